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
from collections import defaultdict
from collections.abc import Callable, Sequence

from kv_patches.connectors.ascend_layerwise import signals
from kv_patches.connectors.ascend_layerwise.protocols import LayerwiseHalf
from kv_patches.connectors.ascend_mooncake import questions
from kv_patches.engine.added_fields import HEARTBEAT as INTERVAL
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.transfer.handoff.fields import NUMBER, PORT, RANKS, TEXT, malformed

_TICK_S = 0.2
_FIELDS = {INTERVAL: NUMBER, "remote_host": TEXT, "remote_port": PORT, "remote_tp_size": RANKS}


def timeout() -> float:
    from vllm import envs

    return float(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)


def _send_heartbeats(requests: Sequence[Request], due: dict[str, float]) -> dict[str, float]:
    """Returns when each request's next one is due."""
    now, next_due = time.monotonic(), {}
    by_rank: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for request in requests:
        name, given = request.request_id, request.kv_transfer_params
        if due.get(name, now) > now:
            next_due[name] = due[name]
        # A copy, since the scheduler's thread changes them.
        elif isinstance(given, dict) and not malformed(params := given.copy(), _FIELDS):
            next_due[name] = now + params[INTERVAL]
            for rank in range(params["remote_tp_size"]):
                by_rank[params["remote_host"], params["remote_port"] + rank].append(name)
    for (host, port), names in by_rank.items():
        questions.tell(host, port, questions.HANDSHAKE, signals.HEARTBEAT, [*map(signals.shared_id, names)])
    return next_due


def _beat(scheduler: Callable[[], Scheduler | None]) -> None:
    """Sends the prefill scheduler's heartbeats from a thread, which no long step or pause can stop."""
    due: dict[str, float] = {}
    while (alive := scheduler()) is not None:
        due = _send_heartbeats(list(alive.requests.values()), due)
        del alive
        time.sleep(_TICK_S)


def start(half: LayerwiseHalf, scheduler: Scheduler) -> None:
    if not half.vllm_config.kv_transfer_config.is_kv_consumer:
        alive = weakref.ref(scheduler)
        threading.Thread(target=_beat, args=(alive,), name="kv-patches-heartbeats", daemon=True).start()
