"""Pairs each block of a load with the prefill server's block for the same tokens.

Symptom: a decode server with larger blocks than the prefill server, or with `enable_permute_local_kv`,
answers with wrong tokens. For a hybrid model, see `mamba`.

Cause: the worker splits its blocks to the prefill server's size, and pairs the two lists from their ends.
But its last block is only partly filled, so after a prefix hit they end at different tokens. From 0.26 the
cache also has its heads before its tokens, and the code that rearranges a load still takes the old order.

Rules:
1. The blocks of a prefix hit are taken off the front of the prefill server's list, so both start together.
2. That code gets a view of the cache in the order that it takes.
"""

from typing import Any

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlWorker, RemoteRank
from kv_patches.runtime import VLLM, Inner, Patch, Side


class SmallerBlocks:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker = worker
        self._ratios: dict[str, int] = {}
        """For each engine whose blocks are smaller, how many fill one here."""

    def note_size(self, inner: Inner[object], nixl_agent_meta: RemoteRank) -> object:
        agent, peer, worker = inner(nixl_agent_meta), nixl_agent_meta, self._worker
        # Where a kernel splits the scheduler's blocks, a list has padding of its own.
        splits = [releases.kernel_blocks(peer), worker._physical_blocks_per_logical_kv_block]
        is_sharded = worker.vllm_config.parallel_config.decode_context_parallel_size > 1
        if peer.block_size < worker.block_size and splits == [1, 1] and not is_sharded:
            self._ratios[peer.engine_id] = worker.block_size // peer.block_size
        else:
            self._ratios.pop(peer.engine_id, None)
        return agent

    def skip_the_hit(self, inner: Inner[None], req_id: str, meta: NixlLoad) -> None:
        ratio = self._ratios.get(meta.remote.engine_id)
        if (
            ratio
            and not releases.has_dcp(meta)
            and len(meta.local_block_ids) == len(meta.remote.block_ids) == 1
        ):
            [local], [remote] = meta.local_block_ids, meta.remote.block_ids
            whole_prompt = -(-len(remote) // ratio)
            meta.remote.block_ids = [remote[max(0, whole_prompt - len(local)) * ratio :]]
        inner(req_id, meta)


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


PATCH = Patch(
    name="worker.nixl-blocks",
    symptom="With NIXL, unequal block sizes or a hybrid model's states yield wrong tokens or a dead engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.34"),
    not_needed={"the NIXL worker pairs blocks by their tokens": releases.PAIRS_BY_TOKEN},
    connector="NixlConnector",
    messages=("AssertionError: SSM can only have one local block",),
    cause="The worker paired the slots of a Mamba state with those that are kept for draft tokens",
    side=Side.BOTH,
)
