"""vLLM's own `MooncakeConnector` decodes from the wrong KV when the two sides' DCP differs.

Cause: it copies blocks one to one between paired TP ranks, whichever tokens each of them holds.

Rule: a decode rank adds its DCP settings to each pull, in a field that a stock peer ignores. A prefill
rank that cannot serve them sends no KV, frees the request, and answers with the reason. The decode
side reports that as a load error.
"""

import functools
from collections.abc import Awaitable
from typing import NamedTuple

from kv_patches.connectors.mooncake.messages import Answering
from kv_patches.connectors.mooncake.protocols import VllmMooncakeWorker, XferMetadata
from kv_patches.connectors.mooncake.releases import MODULE, PULL
from kv_patches.engine.added_fields import SHARDING
from kv_patches.runtime import VLLM, Inner, OtherCure, Patch, Side, defines, logger, mentions, release


class Sharding(NamedTuple):
    tp: int
    dcp: int
    interleave: int


def objection(prefill: Sharding, decode: Sharding) -> str | None:
    """Why the ranks that the connector pairs do not hold the same tokens. None if they do."""
    if prefill.dcp != decode.dcp:
        return "decode_context_parallel_size must be the same on both sides"
    if prefill.dcp == 1:
        return None
    if prefill.interleave != decode.interleave:
        sizes = f"{prefill.interleave} and {decode.interleave}"
        return f"cp_kv_cache_interleave_size must be the same on both sides, and is {sizes}"
    # Decode rank r is served by prefill rank r * ratio.
    ratio, rest = divmod(prefill.tp, decode.tp)
    if rest or ratio % prefill.dcp != 1:
        return "with DCP, these TP sizes pair ranks that hold different tokens; use the same TP on both sides"
    return None


def sharding(worker: VllmMooncakeWorker, pull: object = None) -> Sharding:
    """The engine may settle it late, so it is read for each pull."""
    parallel = worker.vllm_config.parallel_config
    return Sharding(
        worker.tp_size, parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
    )


@functools.cache
def _warn_of_stock_peer() -> None:
    logger.warning(
        "kv-patches: a decode server does not say how it shards KV, so its pairing with this server's DCP "
        "is not checked. Turn dcp.mooncake-pairing on there too."
    )


def check(
    inner: Inner[Awaitable[None]],
    worker: VllmMooncakeWorker,
    identity: bytes,
    sock: Answering,
    meta: XferMetadata,
) -> Awaitable[None]:
    prefill, told = sharding(worker), getattr(meta, SHARDING, None)
    if told is None:
        if prefill.dcp > 1:
            _warn_of_stock_peer()
    elif reason := objection(prefill, decode := Sharding(*told)):
        sock.refuse_layout(f"from TP{prefill.tp}/DCP{prefill.dcp} to TP{decode.tp}/DCP{decode.dcp}: {reason}")
    return inner(identity, sock, meta)


PATCH = Patch(
    name="dcp.mooncake-pairing",
    symptom="With vLLM's MooncakeConnector and unlike DCP on the two sides, tokens are silently wrong",
    upstream=(OtherCure("https://github.com/vllm-project/vllm/pull/53205"),),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={
        "this release has no MooncakeConnector": ~defines(MODULE) & release(VLLM, "<0.12"),
        "its MooncakeConnector tells its peer its DCP size": mentions(PULL, "remote_dcp_size"),
    },
    # Before 0.30 a decode server only logs a refusal, and its request waits.
    needs=("worker.mooncake-failures",),
    connector="MooncakeConnector",
    side=Side.BOTH,
)
