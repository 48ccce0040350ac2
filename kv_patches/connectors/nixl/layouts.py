"""Keeps a server from loading a cache whose pages it would arrange wrongly, for `worker.nixl-parameters`.

The worker joins smaller blocks, and splits a block's heads, by the shape that the attention backend declares.
Some backends keep a block in another order, and the worker cannot rearrange every shape.

1. A hand-off states what both servers must share for that, so the decode server computes the prompt instead.
2. A stock server's hand-off does not. Its number of blocks mostly shows their size, with the same result.
3. Where only the handshake shows it, the worker fails the load before it reads.
"""

from collections.abc import Mapping
from typing import Any

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlWorker, RankKey, RemoteRank
from kv_patches.runtime import Inner, logger, state_of

KERNEL_BLOCK = "the attention kernel's block size (--block-size)"
SPLITS = "the number of kernel blocks in a block (--block-size)"


def packs_blocks(backend: str) -> bool:
    """Whether its kernels keep a block's tokens in an order of their own, so it is not two smaller ones."""
    from vllm import envs

    is_shuffled = backend == "ROCM_AITER_FA" and envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT
    return is_shuffled or backend in ("CPU_ATTN", "ROCM_ATTN")


def own_layout(half: NixlScheduler) -> dict[str, int]:
    """For `state_of`: what this server's hand-offs state. The ranks' handshakes fill it at start-up."""
    return {}


def note_own(inner: Inner[None], half: NixlScheduler, metadata: Mapping[RankKey, Any]) -> None:
    inner(metadata)
    for handshake in list(metadata.values())[:1]:
        rank, stated = releases.rank_in(handshake.agent_metadata_bytes), state_of(half, own_layout)
        if packs_blocks(releases.layout_of(rank).backend):
            stated[KERNEL_BLOCK] = rank.block_size
        if releases.splits_by_its_own_count(rank):
            stated[SPLITS] = half.block_size // rank.block_size


def readable_sizes(half: NixlScheduler, sizes: list[int]) -> list[int]:
    """Which of these block sizes a peer may have. With the handshake's check off, its backend may differ."""
    is_same_backend = half.vllm_config.kv_transfer_config.get_from_extra_config(
        "enforce_handshake_compat", True
    )
    kernel = state_of(half, own_layout).get(KERNEL_BLOCK) if is_same_backend else None
    return [size for size in sizes if size % kernel == 0] if kernel else sizes


def refuse(worker: NixlWorker, request_id: str, load: NixlLoad, reason: str) -> None:
    logger.warning("kv-patches: the load of request %r has failed: %s", request_id, reason)
    releases.fail(worker, request_id, load)


class PeerLayouts(dict[str, releases.PeerLayout]):
    """What the last handshake with each engine has shown."""

    def __init__(self, worker: NixlWorker) -> None:
        self._worker = worker

    def note(self, inner: Inner[object], nixl_agent_meta: RemoteRank) -> object:
        agent = inner(nixl_agent_meta)
        self[nixl_agent_meta.engine_id] = releases.layout_of(nixl_agent_meta)
        return agent

    def post(self, inner: Inner[None], req_id: str, meta: NixlLoad) -> None:
        worker, peer = self._worker, self.get(meta.remote.engine_id)
        if peer and any(meta.local_block_ids) and not worker.use_mla and (reason := self._misfit(meta, peer)):
            return refuse(worker, req_id, meta, reason)
        return inner(req_id, meta)

    def _misfit(self, load: NixlLoad, peer: releases.PeerLayout) -> str | None:
        worker, backend = self._worker, peer.backend or self._worker.backend_name
        if peer.block_size != worker.block_size and (
            packs_blocks(backend) or not releases.rearranges(worker)
        ):
            sizes = f"blocks of {peer.block_size} tokens into blocks of {worker.block_size}"
            return f"NIXL cannot read {sizes} with {backend}. Give both servers the same --block-size"
        if worker.enable_permute_local_kv and not releases.permutes(worker):
            return f"NIXL cannot permute the cache of {worker.backend_name}. Use one VLLM_KV_CACHE_LAYOUT"
        if releases.splits_interleaved_heads(worker, load, peer) and not packs_blocks(backend):
            return (
                "unequal TP needs each head's KV in one piece. Set VLLM_KV_CACHE_LAYOUT=HND on both servers"
            )
        return None
