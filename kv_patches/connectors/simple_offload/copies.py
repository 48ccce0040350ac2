"""Symptom: with `SimpleCPUOffloadConnector`, answers from the CPU cache are wrong, or a cache reset fails.

Cause: the connector keeps a reference to each block that it saves, so no other request can take one.
But it trusts that such a block holds its hash's KV, and it drops the reference only during a step.

Rules:
1. A copy starts after the work that is queued on the model's stream.
2. A saved block is offered only if it still has its hash. A failed load takes that away.
3. An idle engine steps until its saves are reported, and their blocks are free. With `lazy_offload`, a step
   that runs and ends no request starts no save. Such steps would copy the GPU's free blocks over a smaller
   CPU cache for ever, and keep those blocks from a request that waits for them.
4. A request is offered a load only from a point at which the lookup can start, and if
   `transfer/cache_hits.py` allows it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol

from kv_patches.engine.protocols import BlockPool, Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Hook, Message, Patch, members, own_class, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import cache_hits, saves

_CONNECTOR = f"{releases.CONNECTORS}.simple_cpu_offload_connector:SimpleCPUOffloadConnector"
_PLANNER = "vllm.v1.simple_kv_offload.manager:SimpleCPUOffloadScheduler"


class _SimplePlanner(Protocol):
    cpu_block_pool: BlockPool
    _lazy_mode: bool
    _target_free: int
    """How many of the GPU's free blocks a step looks at, for lazy saves."""

    def has_pending_stores(self) -> bool: ...


class _SimpleConnector(Protocol):
    scheduler_manager: _SimplePlanner | None
    """None without prefix caching."""

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> object: ...


class SimpleOffload:
    def __init__(self, scheduler: Scheduler, planner: _SimplePlanner) -> None:
        self._pool, self._planner = scheduler.kv_cache_manager.block_pool, planner
        # The lookup counts from the local hit, as if the request began there.
        groups = scheduler.kv_cache_manager.coordinator.single_type_managers
        chunks = (getattr(group, "attention_chunk_size", 1) for group in groups)
        self._aligned_to = math.lcm(*releases.block_sizes(scheduler), *chunks)
        wrap(planner, "get_num_new_matched_tokens", self._offer)
        wrap(planner, "_process_store_completion", self._publish)
        wrap(scheduler, "has_finished_requests", self._needs_a_step)
        if planner._lazy_mode:
            wrap(planner, "prepare_store_specs", self._save_lazily)

    def _offer(
        self, match: Callable[[Request, int], Offer], request: Request, num_computed_tokens: int
    ) -> Offer:
        if cache_hits.computes_whole_prompt(request) or num_computed_tokens % self._aligned_to:
            # A hit past the end finds nothing, and still lets go of what an earlier lookup has pinned.
            return match(request, request.num_tokens)
        return match(request, num_computed_tokens)

    def _publish(
        self,
        publish: Callable[..., None],
        gpu_block_ids: list[int],
        cpu_block_ids: list[int],
        *details: list[object] | None,
    ) -> None:
        gpu, cpu = self._pool.blocks, self._planner.cpu_block_pool.blocks
        are_right = []
        for source, target in zip(gpu_block_ids, cpu_block_ids, strict=True):
            # From 0.30 the CPU's block gets its hash only now.
            is_right = (key := gpu[source].block_hash) and cpu[target].block_hash in (None, key)
            are_right.append(is_right)
            if not is_right:
                cpu[target].reset_hash()
                self._planner.cpu_block_pool.free_blocks([cpu[target]])
                self._pool.free_blocks([gpu[source]])
        if all(are_right):
            return publish(gpu_block_ids, cpu_block_ids, *details)
        wrong = sum(not each for each in are_right)
        saves.SKIPPED.record("%d of %d blocks lost their hash during their save", wrong, len(are_right))
        columns: tuple[Sequence[object] | None, ...] = (gpu_block_ids, cpu_block_ids, *details)
        return publish(*(each and list(itertools.compress(each, are_right)) for each in columns))

    def _save_lazily(
        self, prepare: Callable[[SchedulerOutput], Result], scheduler_output: SchedulerOutput
    ) -> Result:
        if scheduler_output.num_scheduled_tokens or scheduler_output.finished_req_ids:
            return prepare(scheduler_output)
        target, self._planner._target_free = self._planner._target_free, 0
        try:
            return prepare(scheduler_output)
        finally:
            self._planner._target_free = target

    def _needs_a_step(self, has_finished_requests: Callable[[], bool]) -> bool:
        return has_finished_requests() or self._planner.has_pending_stores()


def _start(scheduler: Scheduler, connector: _SimpleConnector) -> None:
    if connector.scheduler_manager is not None:
        SimpleOffload(scheduler, connector.scheduler_manager)


class _DeviceStream(Protocol):
    def wait_stream(self, stream: object) -> None: ...


class _Copies(Protocol):
    load_gpu_blocks: list[int]
    store_gpu_blocks: list[int]


class _SimpleWorker(Protocol):
    device: object
    load_stream: _DeviceStream
    store_stream: _DeviceStream
    _connector_metadata: _Copies | None


def _after_the_model(launch: Callable[[], Result], worker: _SimpleWorker) -> Result:
    """A save would overtake the step that writes its blocks, and a load the zeroing of its own."""
    if (copies := worker._connector_metadata) and (copies.load_gpu_blocks or copies.store_gpu_blocks):
        import torch

        model_stream = torch.get_device_module(worker.device).current_stream()
        if copies.load_gpu_blocks:
            worker.load_stream.wait_stream(model_stream)
        if copies.store_gpu_blocks:
            worker.store_stream.wait_stream(model_stream)
    return launch()


def _order_copies(module: ModuleType) -> None:
    wrap(own_class(module, "SimpleCPUOffloadWorker"), "get_finished", _after_the_model)


PATCH = Patch(
    name="worker.simple-offload",
    symptom="With SimpleCPUOffloadConnector, wrong KV is offloaded, or an idle engine cannot reset its cache",
    upstream=(*releases.links("issues", 45704), *releases.links("pull", 46278)),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.19"),
    not_needed={"this build has no SimpleCPUOffloadConnector": saves.lacks("SimpleCPUOffloadConnector")},
    needs=("worker.failed-loads",),
    hooks=(
        saves.scheduler_hook(
            _CONNECTOR,
            _start,
            (
                *releases.BLOCK_SIZE_SEAMS,
                "Scheduler.has_finished_requests()",
                *members(f"{releases.OUTPUT}:SchedulerOutput", "num_scheduled_tokens", "finished_req_ids"),
                f"{_CONNECTOR}.scheduler_manager",
                *members(
                    _PLANNER,
                    "cpu_block_pool",
                    "get_num_new_matched_tokens(request, num_computed_tokens)",
                    "_process_store_completion(gpu_block_ids, cpu_block_ids)",
                    "has_pending_stores()",
                    "prepare_store_specs(scheduler_output)",
                    "_lazy_mode",
                    "_target_free",
                ),
                *members("vllm.v1.core.kv_cache_utils:KVCacheBlock", "block_hash", "reset_hash()"),
                "vllm.v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager.attention_chunk_size",
                f"{releases.POOL}.free_blocks(ordered_blocks)",
                *cache_hits.SEAMS,
            ),
        ),
        cache_hits.recurrent_states_hook(_CONNECTOR),
        Hook(
            "vllm.v1.simple_kv_offload.worker",
            _order_copies,
            (
                *members("SimpleCPUOffloadWorker", "get_finished(...)", "_connector_metadata"),
                *members("SimpleCPUOffloadWorker", "device", "load_stream", "store_stream"),
                *members("SimpleCPUOffloadMetadata", "load_gpu_blocks", "store_gpu_blocks"),
            ),
            # From 0.24 a save waits, and from 0.26 the scheduler does not zero the blocks of a load.
            when=releases.ZEROES_LOADED_BLOCKS,
        ),
    ),
    connector="SimpleCPUOffloadConnector",
    cause="A load of another connector failed while its blocks were being offloaded",
    messages=(Message("assert primary_hash is not None", within="in _process_store_completion"),),
)
