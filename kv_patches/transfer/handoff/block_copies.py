"""The workers' half of `samples`: copies blocks within a rank's KV cache.

A layer's cache is one tensor or several. Each has its blocks first, or after the keys and values, and may
split each of the scheduler's blocks into several. The connectors read and write it on the same terms.

The copy runs on the stream of the forward passes, and has ended when the step's output leaves the rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kv_patches.engine.added_fields import COPIES
from kv_patches.runtime import Inner, logger, members, state_of, wrap

CHUNK_BYTES = 1 << 25
"""Blocks pass through memory that the engine has not set aside, so only this much at a time."""

Pairs = list[list[tuple[int, int]]]
"""For each cache group, the ids of each source block and its destination."""


def _tensors(cache: Any) -> Iterator[Any]:
    if isinstance(cache, list | tuple):
        for each in cache:
            yield from _tensors(each)
    elif cache is not None and cache.numel():
        yield cache


def _by_block(tensor: Any, count: int) -> Sequence[Any]:
    """Views of the tensor whose first index is the id of one of the scheduler's `count` blocks."""
    import torch

    if tensor.element_size() == 1:
        tensor = tensor.view(torch.int8)  # Few kernels take FP8.
    parts = tensor.unbind() if len(tensor) == 2 < count else [tensor]
    if len(parts[0]) < count:
        raise ValueError(f"a KV cache of shape {tuple(tensor.shape)} does not have {count} blocks")
    return [part[: len(part) // count * count].unflatten(0, (count, -1)) for part in parts]


def copy_blocks(caches: Sequence[Any], count: int, pairs: Sequence[tuple[int, int]]) -> None:
    import torch

    indices: dict[object, Any] = {}
    for blocks in (view for tensor in _tensors(caches) for view in _by_block(tensor, count)):
        if blocks.device not in indices:
            indices[blocks.device] = torch.tensor(pairs, device=blocks.device)
        if blocks.is_cuda or blocks.is_contiguous():
            for chunk in indices[blocks.device].split(max(1, CHUNK_BYTES // blocks[0].nbytes)):
                blocks[chunk[:, 1]] = blocks[chunk[:, 0]]
        else:
            # Another device may index a strided tensor by rewriting all of it, over other requests' loads.
            for source, destination in pairs:
                blocks[destination].copy_(blocks[source])
    for index in indices.values():
        index.cpu()  # Waits for the stream, on any device. A load may write these blocks once they are free.


class BlockCopier:
    def __init__(self, connector: object, layout: Any) -> None:
        from vllm.v1.worker.worker_base import WorkerBase

        setattr(WorkerBase, COPIES, True)  # `can_all_copy` asks for it.
        self._connector, self._layout = connector, layout
        self._caches: list[list[object]] = []
        """By cache group."""

    def note_caches(self, inner: Inner[None], kv_caches: Mapping[str, object]) -> None:
        groups = self._layout.kv_cache_groups
        self._caches = [[kv_caches.get(name) for name in group.layer_names] for group in groups]
        if len(groups) == 1:
            self._caches = [list(kv_caches.values())]
        inner(kv_caches)

    def note_only_cache(self, inner: Inner[None], kv_cache: object) -> None:
        self._caches = [[kv_cache]]
        inner(kv_cache)

    def start_step(self, inner: Inner[None], connector_metadata: object) -> None:
        inner(connector_metadata)
        if copies := getattr(connector_metadata, COPIES, None):
            try:
                self._copy(list(copies.values()))
            except Exception:
                logger.exception("kv-patches: could not copy the loaded KV to requests %r", list(copies))
                self._fail({block for pairs in copies.values() for group in pairs for _, block in group})

    def _copy(self, copies: Sequence[Pairs]) -> None:
        for caches, *of_group in zip(self._caches, *copies, strict=True):
            if pairs := [pair for each in of_group for pair in each]:
                copy_blocks(caches, self._layout.num_blocks, pairs)

    def _fail(self, blocks: set[int]) -> None:
        def once(inner: Inner[set[int]]) -> set[int]:
            with wrapper:
                return inner() | blocks

        wrapper = wrap(self._connector, "get_block_ids_with_load_errors", once)


def cache_config(connector: object, given: object = None) -> object:
    """For `state_of`: the `KVCacheConfig` that the connector was built with."""
    return given


def keep_cache_config(inner: Inner[None], connector: object, *args: Any, **kwargs: Any) -> None:
    """Remembers the `KVCacheConfig` that a connector is built with, since not every connector keeps it."""
    inner(*args, **kwargs)
    state_of(connector, cache_config, args[2] if len(args) > 2 else kwargs.get("kv_cache_config"))


def copier_of(connector: Any) -> BlockCopier | None:
    layout = state_of(connector, cache_config)
    return BlockCopier(connector, layout) if layout and connector.connector_scheduler is None else None


def can_all_copy(core: Any) -> bool:
    """Whether every worker of this engine core can copy blocks.

    Asks an engine core's workers. Another node may lack the package, and would ignore a copy.
    """
    parallel = core.vllm_config.parallel_config
    if not (parallel.use_ray or parallel.nnodes_within_dp > 1):
        return True
    # Such a worker can run a builtin too.
    return all(core.model_executor.collective_rpc(getattr, args=(COPIES, False)))


SEAMS = (
    "get_block_ids_with_load_errors()",
    *members("vllm.v1.kv_cache_interface:KVCacheConfig", "num_blocks", "kv_cache_groups"),
    *members("vllm.config.parallel:ParallelConfig", "use_ray", "nnodes_within_dp"),
    "vllm.v1.executor.abstract:Executor.collective_rpc",
    "vllm.v1.worker.worker_base:WorkerBase",
)
