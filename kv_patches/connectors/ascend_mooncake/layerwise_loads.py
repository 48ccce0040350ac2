"""The part of `worker.ascend-leases` that gives a `MooncakeLayerwiseConnector` load a time limit.

A decode server sends its block ids to the proxy, and waits for ever for a prefill server to fill them.

1. Under the policy `fail`, a load fails after `VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`.
2. It is not finished, since nothing can stop a late write. Its blocks stay taken until the done signal comes.
3. Under `recompute` it waits, as on stock: the request would leave blocks of its prefix hit to that write.
"""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors import abandoned_loads, load_failures
from kv_patches.runtime import Hook, logger, members, own_class, state_of, wrap

MODULE = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector"
_CONNECTOR, _WORKER = "MooncakeLayerwiseConnector", "MooncakeLayerwiseConnectorWorker"


class _PushedLoad(Protocol):
    local_block_ids: list[list[int]]


class _PushedLoads(Protocol):
    requests: dict[str, _PushedLoad]


class _PushedToWorker(Protocol):
    vllm_config: Any
    request_map: dict[str, str]


def _waiting(worker: object) -> dict[str, tuple[float, _PushedLoad]]:
    """Each load with its deadline, the oldest first."""
    return {}


def _timeout() -> float:
    from vllm import envs

    return float(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)


def _start(inner: Callable[[_PushedLoads], None], worker: _PushedToWorker, metadata: _PushedLoads) -> None:
    inner(metadata)
    config = worker.vllm_config.kv_transfer_config
    if config.is_kv_consumer and config.kv_load_failure_policy == "fail":
        for request_id, load in metadata.requests.items():
            state_of(worker, _waiting)[request_id] = time.monotonic() + _timeout(), load


def _finished(
    inner: Callable[[], tuple[set[str], set[str]]], worker: _PushedToWorker
) -> tuple[set[str], set[str]]:
    sent, loaded = inner()
    waiting = state_of(worker, _waiting)
    for request_id in loaded:
        waiting.pop(request_id, None)
    while waiting and waiting[request_id := next(iter(waiting))][0] < time.monotonic():
        _, load = waiting.pop(request_id)
        # The connector forgets a load that it has reported as failed.
        if request_id in worker.request_map.values():
            logger.warning(
                "kv-patches: no prefill server has sent request %r in %.0f s", request_id, _timeout()
            )
            # Any block fails the request. The first ones may be other requests' too.
            load_failures.report(worker, request_id, [group[-1:] for group in load.local_block_ids])
    return sent, loaded


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, _WORKER), "start_load_kv", _start)
    wrap(own_class(module, _WORKER), "get_finished", _finished)


_SEAMS = (
    *members(_WORKER, "start_load_kv(metadata)", "get_finished()", "vllm_config", "request_map"),
    "MooncakeLayerwiseConnectorMetadata.requests",
    "ReqMeta.local_block_ids",
    "vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
    "vllm.config.kv_transfer:KVTransferConfig.kv_load_failure_policy",
)
HOOKS = (
    Hook(MODULE, _apply, _SEAMS),
    *load_failures.hooks(MODULE, _CONNECTOR),
    abandoned_loads.early_failures(MODULE),
)
