"""Ends a prefill server's leases on time. These are the newest releases' rules, for `worker.nixl-leases`."""

import time
from typing import Any

from kv_patches.connectors.nixl.protocols import NixlScheduler, NixlStep, NixlWorker
from kv_patches.engine.added_fields import CLOCK
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer.load_failures import Connector, TransferResults

FIRST_HEARTBEAT_SECONDS = 0.5


def tell_the_time(inner: Inner[NixlStep], half: NixlScheduler, scheduler_output: object) -> NixlStep:
    step = inner(scheduler_output)
    if step.reqs_to_send:
        vars(step)[CLOCK] = time.perf_counter()
    return step


def use_own_clock(inner: Inner[None], worker: NixlWorker, metadata: NixlStep) -> None:
    """Counts a lease from now. By a scheduler's clock on another host, it would end at once, or never."""
    inner(metadata)
    if metadata.reqs_to_send and (sent_at := vars(metadata).get(CLOCK)) is not None:
        lead = time.perf_counter() - sent_at
        for request_id, end in metadata.reqs_to_send.items():
            if request_id in worker._reqs_to_send:
                worker._reqs_to_send[request_id] = end + lead


def end_in_any_order(inner: Inner[None], worker: NixlWorker, metadata: NixlStep) -> None:
    """Sorts the leases by their end. The worker stops at the first that a heartbeat has renewed."""
    inner(metadata)
    ends = worker._reqs_to_send
    if ends and min(ends.values()) <= time.perf_counter():
        worker._reqs_to_send = dict(sorted(ends.items(), key=lambda lease: lease[1]))


def renew_soon(inner: Inner[None], half: NixlScheduler, request: object) -> None:
    """Brings the next heartbeat forward, since the router may have used up most of a new request's lease."""
    inner(request)
    due = time.perf_counter() + FIRST_HEARTBEAT_SECONDS
    half._last_heartbeat_time = min(half._last_heartbeat_time, due - half._heartbeat_interval)


class ReplicatedRank:
    """A PCP rank whose KV nobody reads. The scheduler frees a hand-off once every rank has reported it."""

    def __init__(self, worker: NixlWorker) -> None:
        self._unreported: set[str] = set()

    def note(self, inner: Inner[None], metadata: NixlStep) -> None:
        inner(metadata)
        self._unreported.update(metadata.reqs_to_send)

    def take(self) -> set[str]:
        unreported, self._unreported = self._unreported, set()
        return unreported


def is_replicated(worker: Any) -> bool:
    is_producer = worker is not None and worker.vllm_config.kv_transfer_config.kv_role == "kv_producer"
    return is_producer and worker.pcp_rank > 0 and not worker.pcp_dcp_sharded


def report_at_once(inner: Inner[TransferResults], connector: Connector) -> TransferResults:
    """The connector drops what such a rank reports."""
    results = inner()
    results.finished_sending.update(state_of(connector.connector_worker, ReplicatedRank).take())
    return results
