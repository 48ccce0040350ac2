"""Keeps the blocks of a get that Mooncake's store has given up on, until its reads have ended.

The store's client waits a minute for its reads. Then it fails their keys, cancels nothing and leaves no
handle. An error that comes sooner comes when every read has ended.

1. Those keys are got again, into the same blocks, until none fails in transfer. A peer's reads start in
   order, so by then each earlier one has started, or the master has dropped that peer.
2. The transport closes a path on which a read makes no progress, so one more of its timeouts ends the rest.
3. Only then is the load marked as finished. It has still failed, and the thread goes on with other loads.
   A synchronous load has no such mark, so its step waits.
"""

import threading
import time
from collections.abc import Callable, Sequence

from kv_patches.runtime import Inner, Intervention, logger, state_of
from kv_patches.transfer.ascend_timeouts import longest_transfer_s
from kv_patches.transfer.stores.protocols import Results

HELD = Intervention(
    "timed_out_gets", "Gets from a store that timed out, and whose blocks were held meanwhile"
)
THREAD = "KVCacheStoreRecvingThread"
GIVES_UP_S = 60.0
"""The client's timeout, which no setting changes. TCP closes a silent path in as long, and RDMA sooner."""
TRANSFER_FAILED = -800
"""Mooncake's code."""
_REPEAT_S = 5.0

_Columns = Sequence[Sequence[object]]
"""A get's keys, addresses and sizes."""


def _in_transfer(columns: _Columns, results: Results) -> _Columns:
    failed = [index for index, result in enumerate(results or ()) if result == TRANSFER_FAILED]
    return [[column[index] for index in failed] for column in columns]


def _outlast(get: Inner[Results], columns: _Columns) -> None:
    while columns[0]:
        time.sleep(_REPEAT_S)
        try:
            columns = _in_transfer(columns, get(*columns))
        except Exception:
            logger.exception("kv-patches: could not repeat a get that has timed out")
            break
    time.sleep(max(GIVES_UP_S, longest_transfer_s()))


class LateFinishes:
    """Puts off the end of a load whose get has timed out, for a thread that runs one load at a time."""

    def __init__(self, thread: threading.Thread) -> None:
        self.waits: list[Callable[[], None]] = []

    def finish(self, finish: Inner[None]) -> None:
        waits, self.waits = self.waits, []

        def finish_late() -> None:
            for wait in waits:
                wait()
            finish()

        if not waits:
            return finish()
        return threading.Thread(target=finish_late, name="kv-patches-late-get", daemon=True).start()


def get(ask: Inner[Results], columns: _Columns, set_device: Callable[[], object] = lambda: None) -> Results:
    """`ask(keys, addresses, sizes)` gets blocks, and gives Mooncake's code for a key that fails."""
    start = time.monotonic()
    results = ask(*columns)
    # The client goes by the wall clock, in whole milliseconds.
    if time.monotonic() < start + GIVES_UP_S - 1 or TRANSFER_FAILED not in (results or ()):
        return results
    late = _in_transfer(columns, results)
    HELD.record("%d keys", len(late[0]))
    logger.warning("kv-patches: a get from the KV store timed out, and keeps its blocks until it ends")

    def wait() -> None:
        set_device()
        _outlast(ask, late)

    if type(thread := threading.current_thread()).__name__ == THREAD:
        state_of(thread, LateFinishes).waits.append(wait)
    else:
        wait()
    return results
