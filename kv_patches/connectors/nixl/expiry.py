"""Ends a prefill server's leases on time. These are the newest releases' rules, for `worker.nixl-leases`.

1. A worker counts a lease from when it hears of it. The scheduler's clock may be another host's, and then
   the blocks would be freed at once, or never.
2. A lease that heartbeats renew does not keep those after it from ending.
3. A request that has to queue on the decode server has its lease renewed soon after it arrives, since
   the router may have used up most of it.
"""

import time
from collections.abc import Callable
from typing import Protocol

from kv_patches.connectors.nixl import releases
from kv_patches.connectors.nixl.protocols import NixlStep, NixlWorker
from kv_patches.runtime import wrap

FIRST_HEARTBEAT_SECONDS = 0.5
_CLOCK = "kv_patches_clock"


class Heartbeats(Protocol):
    _heartbeat_interval: float
    _last_heartbeat_time: float


def _tell_the_time(half: object) -> None:
    def build(inner: Callable[[object], NixlStep], scheduler_output: object) -> NixlStep:
        step = inner(scheduler_output)
        if step.reqs_to_send:
            vars(step)[_CLOCK] = time.perf_counter()
        return step

    wrap(half, "build_connector_meta", build)


def _use_own_clock(worker: NixlWorker) -> None:
    def start(inner: Callable[[NixlStep], None], metadata: NixlStep) -> None:
        inner(metadata)
        if (sent_at := vars(metadata).get(_CLOCK)) is not None:
            lead = time.perf_counter() - sent_at
            for request_id in metadata.reqs_to_send.keys() & worker._reqs_to_send.keys():
                worker._reqs_to_send[request_id] = metadata.reqs_to_send[request_id] + lead

    wrap(worker, "start_load_kv", start)


def _end_in_any_order(worker: NixlWorker) -> None:
    def start(inner: Callable[[NixlStep], None], metadata: NixlStep) -> None:
        """Sorts the leases by their end, since the worker stops at the first that has not ended."""
        inner(metadata)
        ends = worker._reqs_to_send
        if ends and min(ends.values()) <= time.perf_counter():
            worker._reqs_to_send = dict(sorted(ends.items(), key=lambda lease: lease[1]))

    wrap(worker, "start_load_kv", start)


def _renew_soon(half: Heartbeats) -> None:
    def on_new_request(inner: Callable[[], None]) -> None:
        inner()
        due = time.perf_counter() + FIRST_HEARTBEAT_SECONDS
        half._last_heartbeat_time = min(half._last_heartbeat_time, due - half._heartbeat_interval)

    wrap(half, "on_new_request", on_new_request)


_ONE_CLOCK = ~releases.has("step", "scheduler_clock")
HOOKS = (
    *releases.on_each("scheduler", _tell_the_time, "build_connector_meta(scheduler_output)", when=_ONE_CLOCK),
    *releases.on_each("worker", _use_own_clock, "start_load_kv(metadata)", "_reqs_to_send", when=_ONE_CLOCK),
    *releases.on_each(
        "worker",
        _end_in_any_order,
        "start_load_kv(metadata)",
        "_reqs_to_send",
        when=releases.has("worker", "_send_heartbeats")
        & ~releases.has("worker", "_reap_expired_send_leases"),
    ),
    *releases.on_each(
        "scheduler",
        _renew_soon,
        "on_new_request(...)",
        "_heartbeat_interval",
        when=releases.has("scheduler", "_last_heartbeat_time")
        & ~releases.has("scheduler", "_new_heartbeat_reqs"),
    ),
)
