"""Pairs each block of a load with the prefill server's block for the same tokens.

Symptom: a pair answers with wrong tokens if it has unequal block sizes or `enable_permute_local_kv`, and
before 0.25 if it has draft tokens. See also `mamba` and `push_blocks`.

Cause: the worker pairs the two lists of blocks from their ends. But they end at different tokens if their
last blocks are of unequal size, or if only one has blocks for draft tokens. Up to 0.28 the code that
joins smaller blocks takes every cache to have its heads outermost, and from 0.26 it takes the old shape.

Rules:
1. A prefill server hands off no block for draft tokens that the decode server would not have.
2. The decode worker brings the two lists to the same tokens, whatever the prefill server has handed off.
3. The code that rearranges a load gets the dimensions in the order that it takes. Smaller blocks that have
   their tokens outermost are joined as they land, and are left alone.
"""

from typing import Any, NamedTuple

from kv_patches.connectors.nixl import layouts, releases
from kv_patches.connectors.nixl.layouts import PeerLayouts
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlStep, NixlWorker, Tables
from kv_patches.engine.added_fields import LOADED_TOKENS
from kv_patches.engine.protocols import Request
from kv_patches.runtime import VLLM, Inner, Patch, Side, state_of
from kv_patches.transfer.handoff.gate import Finish
from kv_patches.transfer.load_failures import NULL_BLOCK
from kv_patches.transfer.releases import lookahead_of_loads


class _AttentionGroup(NamedTuple):
    block_size: int
    window: int | None
    """The connector keeps only the last blocks of a sliding window's list."""


def _groups_of(half: NixlScheduler | NixlWorker) -> dict[int, _AttentionGroup]:
    """The cache groups that have a slot for each token, by their place in a load's lists."""
    from vllm.v1 import kv_cache_interface as specs

    whole = specs.FullAttentionSpec, specs.ChunkedLocalAttentionSpec
    groups = {}
    for index, group in enumerate(releases.transferred_groups(half.kv_cache_config)):
        spec = group.kv_cache_spec
        is_uniform = isinstance(spec, specs.UniformTypeKVCacheSpecs)
        if isinstance(spec, specs.SlidingWindowSpec):
            groups[index] = _AttentionGroup(spec.block_size, spec.sliding_window)
        elif all(
            isinstance(each, whole) for each in (spec.kv_cache_specs.values() if is_uniform else [spec])
        ):
            groups[index] = _AttentionGroup(spec.block_size, None)
    return groups


def _slots(config: Any, tokens: int) -> int:
    """For how many tokens each rank of a decode server allocates, to load so many. PCP splits no list."""
    return _blocks(tokens + lookahead_of_loads(config), config.parallel_config.decode_context_parallel_size)


def _blocks(tokens: int, size: int) -> int:
    return -(-tokens // size)


def blocks_of_a_load(half: NixlScheduler, tokens: int, block_size: int) -> int:
    """How many a decode server like this one has for so many tokens."""
    return _blocks(_slots(half.vllm_config, tokens), block_size)


def hand_off_no_lookahead(
    inner: Inner[Finish], half: NixlScheduler, request: Request, block_ids: Tables
) -> Finish:
    groups, tokens = state_of(half, _groups_of).items(), request.num_computed_tokens
    ends = {at: blocks_of_a_load(half, tokens, group.block_size) for at, group in groups}
    return inner(request, tuple(table[: ends.get(at)] for at, table in enumerate(block_ids)))


def has_drafts(half: NixlScheduler) -> bool:
    return half.vllm_config.speculative_config is not None


def count_tokens(inner: Inner[NixlStep], half: NixlScheduler, scheduler_output: object) -> NixlStep:
    if not half._reqs_need_recv:
        return inner(scheduler_output)
    tokens = {name: request.num_computed_tokens for name, (request, *_) in half._reqs_need_recv.items()}
    step = inner(scheduler_output)
    for request_id, count in tokens.items():
        vars(step.reqs_to_recv[request_id])[LOADED_TOKENS] = count
    return step


def pair(inner: Inner[None], worker: NixlWorker, req_id: str, meta: NixlLoad) -> None:
    # From 0.32 a load comes here before its handshake too, and again after it.
    peer = state_of(worker, PeerLayouts).get(meta.remote.engine_id)
    tokens = vars(meta).pop(LOADED_TOKENS, 0) if peer else 0
    groups = len(releases.transferred_groups(worker.kv_cache_config))
    is_alike = len(meta.local_block_ids) == len(meta.remote.block_ids) == groups
    is_alike = is_alike and not releases.maps_regions(worker, meta)
    if peer and peer.block_size < worker.block_size and not meta.local_block_ids and groups == 1:
        meta.local_physical_block_ids = [[]]  # Or, up to 0.26, the release of smaller blocks raises.
    elif tokens and peer and is_alike and (splits := releases.splits_of(worker, meta, peer)):
        try:
            _line_up(worker, meta, tokens, peer.block_size, peer.block_size * splits)
        except _UnpairableError as reason:
            return layouts.refuse(worker, req_id, meta, str(reason))
    return inner(req_id, meta)


class _UnpairableError(Exception):
    pass


def _line_up(worker: NixlWorker, load: NixlLoad, tokens: int, their_kernel: int, theirs: int) -> None:
    """Makes the prefill server's lists begin at the first token that this rank loads, and end with its own.

    They have the scheduler's blocks, of `theirs` tokens, which the worker splits into the kernel's.
    """
    config, ours = worker.vllm_config, worker.block_size * worker._physical_blocks_per_logical_kv_block
    unequal = f"blocks of {theirs} tokens cannot be read into blocks of {ours} here. Use one --block-size"
    if releases.maps_dcp(worker, load) and ours != theirs:
        raise _UnpairableError(unequal)
    if ours == theirs and not releases.hands_off_lookahead():
        return
    groups, remote, slots = state_of(worker, _groups_of), list(load.remote.block_ids), _slots(config, tokens)
    lookahead = lookahead_of_loads(config)
    # Only a list that no window has cut shows how many blocks for draft tokens it has more than this server.
    spare = {
        size: len(remote[at]) - _blocks(slots, size * theirs // ours)
        for at, (size, window) in groups.items()
        if not window
    }
    if ours == theirs and not lookahead and not any(spare.values()):
        return
    local, has_states = list(load.local_physical_block_ids), worker._has_mamba
    for at, (size, window) in groups.items():
        their_size, extra = size * theirs // ours, spare.get(size, 0)
        if -extra > _blocks(lookahead, their_size):
            raise _UnpairableError("the hand-off has too few blocks for this prompt")
        end, their_end = _blocks(slots, size) * size, _blocks(slots, their_size)
        start = end - len(load.local_block_ids[at]) * size
        # A block that only this server has for draft tokens holds nothing yet, so any block will do for it.
        table = _filled(list(remote[at]), len(remote[at]) - extra)
        first = start // their_size - (their_end - len(table))
        is_cut = window and len(load.local_block_ids[at]) > _blocks(window, size)
        if (first < 0 < extra) or (window and is_cut and lookahead and start > max(0, tokens - window)):
            raise _UnpairableError("a block for draft tokens has pushed a part of the window out of the load")
        table = [NULL_BLOCK] * -first + table[max(0, first) :]
        if their_kernel == worker.block_size:
            # The worker pairs the kernel's blocks one to one, so each list is filled up to the other's end.
            table = _filled(table, len(table) + _blocks(end, their_size) - their_end)
            if not has_states:  # Beside a Mamba state, it pairs them from their starts.
                local[at] = [*local[at], *[NULL_BLOCK] * (-end % their_size // their_kernel)]
        elif start % their_size or (their_end * their_size > end and not has_states):
            raise _UnpairableError(unequal)
        remote[at] = table
    load.remote.block_ids, load.local_physical_block_ids = remote, local


def _filled(table: list[int], length: int) -> list[int]:
    """The table cut to that length, or with its last block repeated."""
    return table[:length] + table[-1:] * (length - len(table))


def join_only_heads_first(
    inner: Inner[None], worker: NixlWorker, block_size_ratio: int, block_ids_list: object
) -> None:
    if worker.enable_permute_local_kv or not releases.has_tokens_outermost(worker):
        inner(block_size_ratio, block_ids_list)
    else:
        releases.without_joining(worker, inner, block_size_ratio, block_ids_list)


def rearrange_tokens_first(inner: Inner[None], worker: NixlWorker) -> None:
    def view(cache: Any) -> object:
        return cache.transpose(1, 2) if not isinstance(cache, list) and cache.ndim == 4 else cache

    name = releases.rearranged_caches(worker)
    caches = vars(worker)[name]
    views = (
        {layer: view(caches[layer]) for layer in caches} if isinstance(caches, dict) else map(view, caches)
    )
    setattr(worker, name, type(caches)(views))
    try:
        inner()
    finally:
        setattr(worker, name, caches)


def wait_for_states(inner: Inner[tuple[set[str], set[str]]], worker: NixlWorker) -> tuple[set[str], set[str]]:
    """On ROCm a kernel may not yet see a Mamba state that has been read. From 0.25 the worker waits too."""
    import torch

    sent, received = inner()
    if received:
        torch.accelerator.synchronize()
    return sent, received


def reads_states_on_rocm(worker: NixlWorker) -> bool:
    from vllm.platforms import current_platform

    return worker._has_mamba and not worker.use_host_buffer and current_platform.is_rocm()


PATCH = Patch(
    name="worker.nixl-blocks",
    symptom="With NIXL, unequal blocks, draft tokens, Mamba states or a pushed prefix hit yield wrong tokens",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.34"),
    not_needed={"the NIXL worker pairs blocks by their tokens": releases.PAIRS_BY_TOKEN},
    needs=("worker.nixl-failures",),
    connector="NixlConnector",
    messages=("AssertionError: SSM can only have one local block",),
    cause="The worker paired the slots of a Mamba state with those that are kept for draft tokens",
    side=Side.BOTH,
)
