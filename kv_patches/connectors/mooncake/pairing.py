"""vLLM's own `MooncakeConnector` decodes from the wrong KV when the two sides' DCP differs.

Cause: it copies blocks one to one between paired TP ranks, whichever tokens each of them holds.

Rule: a decode rank adds its DCP settings to each pull, in a field that a stock peer ignores. A prefill
rank that cannot serve them sends no KV, frees the request, and answers with the reason. The decode
side reports that as a load error.
"""

import functools
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from kv_patches.connectors.mooncake.failures import PullMetas, PullResponse, block_groups
from kv_patches.connectors.mooncake.pull_fields import add_field
from kv_patches.connectors.mooncake.refusing_socket import AnsweringWorker, RefusingSocket, RouterSocket
from kv_patches.runtime import (
    VLLM,
    Cure,
    Hook,
    Patch,
    Side,
    defines,
    logger,
    mentions,
    own_class,
    release,
    wrap,
)
from kv_patches.transfer import load_failures
from kv_patches.transfer.refusals import REFUSED

_MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector"
_FIELD = "kv_patches_sharding"
_REFUSAL = "kv-patches: MooncakeConnector cannot transfer KV"
# Such a build would leave the request waiting.
_ONLY_LOGS_FAILED_PULLS = ~defines(f"{_MODULE}:MooncakeConnectorWorker._handle_failed_recv")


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


class _PairedWorker(AnsweringWorker, Protocol):
    vllm_config: Any
    tp_rank: int
    tp_size: int


class ShardedPull(Protocol):
    remote_tp_rank: int
    req_blocks: dict[str, tuple[str, list[int] | list[list[int]]]]
    """On 0.18 a request has one list of blocks, and later one for each cache group."""


def _sharding(worker: _PairedWorker) -> Sharding:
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


def refuse(worker: _PairedWorker, sock: RouterSocket, meta: ShardedPull, reason: str) -> RouterSocket:
    """Takes the blocks out of a pull. Returns the socket on which the stock code is to answer it."""
    message = f"{_REFUSAL} {reason}"
    refused = {name for name, (_, blocks) in meta.req_blocks.items() if any(each != [] for each in blocks)}
    for request in refused:
        logger.error("%s (request %r)", message, request)
        if worker.tp_rank == 0 and meta.remote_tp_rank == 0:
            REFUSED.record("%s", message)
        # A pull of no blocks is how the stock code is told to free a request.
        meta.req_blocks[request] = meta.req_blocks[request][0], []
    return RefusingSocket(worker, sock, refused, message)


def _send(
    send: Callable[[bytes, RouterSocket, ShardedPull], Awaitable[None]],
    worker: _PairedWorker,
    identity: bytes,
    sock: RouterSocket,
    meta: ShardedPull,
) -> Awaitable[None]:
    prefill, decode = _sharding(worker), getattr(meta, _FIELD, None)
    if decode is None:
        if prefill.dcp > 1:
            _warn_of_stock_peer()
    elif reason := objection(prefill, decode):
        sides = f"from TP{prefill.tp}/DCP{prefill.dcp} to TP{decode.tp}/DCP{decode.dcp}"
        sock = refuse(worker, sock, meta, f"{sides}: {reason}")
    return send(identity, sock, meta)


def _finish_refused(
    read: Callable[[PullResponse, PullMetas], None],
    worker: _PairedWorker,
    response: PullResponse,
    pull_metas: PullMetas,
) -> None:
    if response.err_reqs and (response.err_msg or "").startswith(_REFUSAL):
        logger.error("%s (requests %r)", response.err_msg, response.err_reqs)
        for request in response.err_reqs:
            load_failures.report(worker, request, block_groups(pull_metas[request]))
        response.ok_reqs, response.err_reqs = [*(response.ok_reqs or ()), *response.err_reqs], None
    read(response, pull_metas)


def _patch_pulls(module: ModuleType) -> None:
    wrap(own_class(module, "MooncakeConnectorWorker"), "send_kv_to_decode", _send)


def _patch_reports(module: ModuleType) -> None:
    wrap(own_class(module, "MooncakeConnectorWorker"), "process_pulling_result", _finish_refused)


PATCH = Patch(
    name="dcp.mooncake-pairing",
    symptom="With vLLM's MooncakeConnector and unlike DCP on the two sides, tokens are silently wrong",
    upstream=(Cure("https://github.com/vllm-project/vllm/pull/53205"),),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={
        "this release has no MooncakeConnector": ~defines(_MODULE) & release(VLLM, "<0.12"),
        "its MooncakeConnector tells its peer its DCP size": mentions(
            f"{_MODULE}:MooncakeXferMetadata", "remote_dcp_size"
        ),
    },
    hooks=(
        # The engine may settle the sharding late, so each pull asks.
        add_field(_FIELD, Sharding, lambda worker, pull: _sharding(worker)),
        Hook(
            _MODULE,
            _patch_pulls,
            (
                "MooncakeConnectorWorker.send_kv_to_decode(identity, sock, meta)",
                "MooncakeConnectorWorker._encoder",
                "MooncakeConnectorWorker._xfer_resp_decoder",
                "MooncakeConnectorWorker.vllm_config",
                "MooncakeConnectorWorker.tp_rank",
                "MooncakeConnectorWorker.tp_size",
                "MooncakeXferMetadata.req_blocks",
                "MooncakeXferMetadata.remote_tp_rank",
                "MooncakeXferResponse.ok_reqs",
                "MooncakeXferResponse.err_reqs",
                "MooncakeXferResponse.err_msg",
                "vllm.config.parallel:ParallelConfig.decode_context_parallel_size",
                "vllm.config.parallel:ParallelConfig.cp_kv_cache_interleave_size",
            ),
        ),
        Hook(
            _MODULE,
            _patch_reports,
            (
                "MooncakeConnectorWorker.process_pulling_result(response, pull_metas)",
                "PullReqMeta.local_block_ids",
            ),
            when=_ONLY_LOGS_FAILED_PULLS,
        ),
        *load_failures.hooks(_MODULE, "MooncakeConnector", when=_ONLY_LOGS_FAILED_PULLS),
    ),
    needs=load_failures.NEEDS,
    connector="MooncakeConnector",
    side=Side.BOTH,
)
