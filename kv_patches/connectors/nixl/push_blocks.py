"""Pairs the blocks of `NixlPushConnector`, for `worker.nixl-blocks`.

Up to vLLM 0.27 the prefill worker pairs the two lists from their starts. But the decode server registers only
the blocks that it lacks, so after a prefix hit, or with a sliding window, they get the KV of earlier tokens.

1. The decode server puts the null block in the place of each that it leaves out. So a stock prefill server
   writes every other block rightly.
2. The prefill worker does the same to a stock decode server's list, and then leaves those pairs out.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.nixl import blocks, mamba, releases
from kv_patches.connectors.nixl.protocols import NixlLoad, NixlScheduler, NixlWorker, Tables
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff.gate import Finish
from kv_patches.transfer.load_failures import NULL_BLOCK


def hand_off_the_prompt(
    inner: Inner[Finish], half: NixlScheduler, request: Request, block_ids: Tables
) -> Finish:
    """A prefill leg may generate several tokens, whose blocks would shift the pairs.

    With several cache groups, `PushGate` lets it generate only one.
    """
    if len(block_ids) == 1 and request.num_computed_tokens > request.num_prompt_tokens:
        block_ids = (
            block_ids[0][: blocks.blocks_of_a_load(half, request.num_prompt_tokens, half.block_size)],
        )
    return inner(request, block_ids)


def pad(inner: Inner[None], half: NixlScheduler, request: Request, blocks: Any) -> None:
    inner(request, blocks)
    if registration := half._push_pending_registrations.get(request.request_id):
        whole = releases.clipped(half, blocks.get_block_ids())
        groups = zip(registration["local_block_ids"], whole, strict=True)
        registration["local_block_ids"] = [_padded(own, len(table)) for own, table in groups]


def pair(inner: Inner[None], worker: NixlWorker, req_id: str, meta: NixlLoad) -> None:
    splits = worker.transfer_topo.get_engine_info(meta.remote.engine_id).remote_physical_blocks_per_logical
    states, sources, targets = mamba.state_groups(worker.kv_cache_config), [], []
    lists = zip(meta.local_block_ids, meta.local_physical_block_ids, meta.remote.block_ids, strict=True)
    for group, (own, source, target) in enumerate(lists):
        # The lists may also differ in length by unequal blocks, or by the scratch slots after a Mamba state.
        is_comparable = (
            _nulls(own) if group in states else splits == worker._physical_blocks_per_logical_kv_block
        )
        padded = _padded(target, len(own)) if is_comparable else target
        skipped = _nulls(padded)
        sources.append(source[skipped * (1 if group in states else splits) :])
        targets.append(padded[skipped:])
    meta.local_physical_block_ids, meta.remote.block_ids = sources, targets
    inner(req_id, meta)


def _padded(table: Sequence[int], length: int) -> list[int]:
    return [NULL_BLOCK] * (length - len(table)) + list(table)


def _nulls(table: Sequence[int]) -> int:
    return sum(1 for _ in itertools.takewhile(NULL_BLOCK.__eq__, table))
