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

from collections.abc import Callable

from kv_patches.connectors.nixl import mamba, releases
from kv_patches.connectors.nixl.protocols import LayerCache, NixlLoad, NixlWorker, RemoteRank
from kv_patches.runtime import VLLM, Patch, Side, defines, mentions, release, wrap
from kv_patches.scheduler.releases import expects


class SmallerBlocks:
    def __init__(self, worker: NixlWorker) -> None:
        self._worker = worker
        self._ratios: dict[str, int] = {}
        """For each engine whose blocks are smaller, how many fill one here."""
        wrap(worker, "add_remote_agent", self._note_size)
        wrap(worker, "_read_blocks_for_req", self._skip_the_hit)

    def _note_size(self, inner: Callable[[RemoteRank], object], nixl_agent_meta: RemoteRank) -> object:
        agent, peer, worker = inner(nixl_agent_meta), nixl_agent_meta, self._worker
        # Where a kernel splits the scheduler's blocks, a list has padding of its own.
        splits = [getattr(peer, "physical_blocks_per_logical_kv_block", 1)]
        splits.append(worker._physical_blocks_per_logical_kv_block)
        is_sharded = worker.vllm_config.parallel_config.decode_context_parallel_size > 1
        if peer.block_size < worker.block_size and splits == [1, 1] and not is_sharded:
            self._ratios[peer.engine_id] = worker.block_size // peer.block_size
        else:
            self._ratios.pop(peer.engine_id, None)
        return agent

    def _skip_the_hit(self, inner: Callable[[str, NixlLoad], None], req_id: str, meta: NixlLoad) -> None:
        ratio = self._ratios.get(meta.remote.engine_id)
        if (
            ratio
            and getattr(meta, "dcp_size", 1) == 1
            and len(meta.local_block_ids) == len(meta.remote.block_ids) == 1
        ):
            [local], [remote] = meta.local_block_ids, meta.remote.block_ids
            whole_prompt = -(-len(remote) // ratio)
            meta.remote.block_ids = [remote[max(0, whole_prompt - len(local)) * ratio :]]
        inner(req_id, meta)


def _rearrange_tokens_first(worker: NixlWorker) -> None:
    def view(cache: LayerCache) -> LayerCache:
        return cache.transpose(1, 2) if not isinstance(cache, list) and cache.ndim == 4 else cache

    def rearrange(inner: Callable[[], None]) -> None:
        views: dict[str, object]
        if hasattr(worker, "_attention_kv_caches"):
            views = {"_attention_kv_caches": list(map(view, worker._attention_kv_caches))}
        else:
            views = {"device_kv_caches": {name: view(each) for name, each in worker.device_kv_caches.items()}}
        caches = {name: vars(worker)[name] for name in views}
        vars(worker).update(views)
        try:
            inner()
        finally:
            vars(worker).update(caches)

    wrap(worker, "post_process_device_kv_on_receive", rearrange)


_REARRANGE = "vllm.distributed.kv_transfer.kv_connector.utils:kv_postprocess_blksize_and_layout_on_receive"
_TAKES_THE_OLD_ORDER = release(VLLM, ">=0.26") & ~mentions(_REARRANGE, "transpose")
_PAIRS_BY_TOKEN = defines(f"{releases.METADATA}:ReqMeta.covered_sub_blocks")
PATCH = Patch(
    name="worker.nixl-blocks",
    symptom="With NIXL, unequal block sizes or a hybrid model's states yield wrong tokens or a dead engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.34"),
    not_needed={"the NIXL worker pairs blocks by their tokens": _PAIRS_BY_TOKEN},
    hooks=(
        *releases.on_each(
            "worker",
            SmallerBlocks,
            "add_remote_agent(nixl_agent_meta)",
            "_read_blocks_for_req(req_id, meta)",
            "block_size",
            "vllm_config",
            "_physical_blocks_per_logical_kv_block",
        ),
        expects(
            f"{releases.METADATA}:NixlAgentMetadata.physical_blocks_per_logical_kv_block",
            where=release(VLLM, ">=0.22"),
        ),
        expects(f"{releases.METADATA}:ReqMeta.dcp_size", where=release(VLLM, ">=0.29")),
        *releases.on_each(
            "worker",
            _rearrange_tokens_first,
            "post_process_device_kv_on_receive(...)",
            "_attention_kv_caches | device_kv_caches",
            when=_TAKES_THE_OLD_ORDER,
        ),
        *mamba.HOOKS,
    ),
    connector="NixlConnector",
    messages=("AssertionError: SSM can only have one local block",),
    cause="The worker paired the slots of a Mamba state with those that are kept for draft tokens",
    side=Side.BOTH,
)
