"""Tells a decode rank that a load which has not come yet is still on its way.

A layerwise decode server does not know which prefill server will write, so it cannot ask. Its load fails only
when neither of these has been true for `VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`:

1. The prefill server says that it has the request. It does so at the interval that the decode server names.
2. No prefill server has ever said so, and the call to the proxy is still open. The proxy answers that call
   when the prefill server has answered it, so this serves for a stock prefill server.
"""

import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from kv_patches.connectors.ascend_layerwise import signals
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import members, wrap
from kv_patches.scheduler.releases import REQUEST
from kv_patches.transfer import saves
from kv_patches.transfer.handoff import fields

INTERVAL = "kv_patches_heartbeat_s"
"""In the `kv_transfer_params` that the proxy passes on."""
_PROXY_CALLS = "kv_patches_proxy_calls"
"""On a step's metadata."""
_TICK_S = 0.2
_FIELDS = {
    INTERVAL: fields.NUMBER,
    "remote_host": fields.TEXT,
    "remote_port": fields.PORT,
    "remote_tp_size": fields.RANKS,
}


class _PushedRequest(Protocol):
    request_id: str
    kv_transfer_params: object


def timeout() -> float:
    from vllm import envs

    return float(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)


def proxy_calls(metadata: object) -> Sequence[tuple[str, bool]]:
    """Each request whose call to the proxy has opened (True) or ended since the last step."""
    return getattr(metadata, _PROXY_CALLS, ())


class _ProxyCalls:
    """Tells the decode workers which loads have a call to the proxy that is still open."""

    def __init__(self, half: Any) -> None:
        self._half = half
        self._changes: deque[tuple[str, bool]] = deque()
        wrap(half, "update_state_after_alloc", self._admit)
        wrap(half, "build_connector_meta", self._build)

    def _admit(self, admit: Callable[[_PushedRequest], None], request: _PushedRequest) -> None:
        request_id = request.request_id

        def submit(inner: Callable[..., Future[None]], post: object, *, message: fields.Params) -> object:
            call = inner(post, message=message | {INTERVAL: timeout() / 4})
            if not call.done():
                self._changes.append((request_id, True))
                call.add_done_callback(lambda _: self._changes.append((request_id, False)))
            return call

        with wrap(self._half.executor, "submit", submit):
            admit(request)

    def _build(self, build: Callable[[], object]) -> object:
        metadata = build()
        if self._changes:
            setattr(metadata, _PROXY_CALLS, [self._changes.popleft() for _ in range(len(self._changes))])
        return metadata


def _send_heartbeats(requests: Sequence[_PushedRequest], due: dict[str, float]) -> dict[str, float]:
    """Returns when each request's next one is due."""
    now, next_due = time.monotonic(), {}
    by_rank: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for request in requests:
        name, given = request.request_id, request.kv_transfer_params
        if due.get(name, now) > now:
            next_due[name] = due[name]
        # A copy, since the scheduler's thread changes them.
        elif isinstance(given, dict) and not fields.malformed(params := given.copy(), _FIELDS):
            next_due[name] = now + params[INTERVAL]
            for rank in range(params["remote_tp_size"]):
                by_rank[params["remote_host"], params["remote_port"] + rank].append(name)
    for (host, port), names in by_rank.items():
        signals.send_notice(host, port, signals.HEARTBEAT, names)
    return next_due


def _beat(scheduler: Callable[[], Any]) -> None:
    """Sends the prefill scheduler's heartbeats from a thread, which no long step or pause can stop."""
    due: dict[str, float] = {}
    while (alive := scheduler()) is not None:
        due = _send_heartbeats(list(alive.requests.values()), due)
        del alive
        time.sleep(_TICK_S)


def _start(scheduler: Scheduler, connector: Any) -> None:
    config = connector.connector_scheduler.vllm_config.kv_transfer_config
    if not config.is_kv_consumer:
        alive = weakref.ref(scheduler)
        threading.Thread(target=_beat, args=(alive,), name="kv-patches-heartbeats", daemon=True).start()
    elif config.kv_load_failure_policy == "fail":
        _ProxyCalls(connector.connector_scheduler)


_SEAMS = (
    *signals.SEAMS,
    "Scheduler.requests",
    f"{REQUEST}.kv_transfer_params",
    f"{signals.CONNECTOR}.connector_scheduler",
    *members(
        f"{signals.MODULE}:{signals.HALF}",
        "vllm_config",
        "executor",
        "update_state_after_alloc(request, ...)",
        "build_connector_meta(...)",
        "_access_metaserver(url, message)",
    ),
    "vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
)
HOOK = saves.scheduler_hook(signals.CONNECTOR, _start, _SEAMS)
