"""Notices each load from a store that fails, whatever the connector makes of it.

1. If any get of a load fails, or the load raises, the whole load has failed. The connector may have given
   up on the rest, and each rank starts at another block.
2. The blocks that the request had from the prefix cache are not part of the load. Others may be using them.
3. The failure is noted before the load is marked as finished, and it is always so marked.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from kv_patches.runtime import Inner, logger
from kv_patches.transfer.stores.protocols import Results, StoreJob, Tables, TransferThread
from kv_patches.transfer.stores.releases import tables_of

on_failure: ContextVar[Callable[[], None] | None] = ContextVar("on_failure", default=None)
"""Notes a failure of the load that this thread is running."""


def watch(get: Callable[[], Results], is_failure: Callable[[int], bool]) -> Results:
    """Runs one get, and tells the running load if it raises or gives a code that `is_failure`."""
    results = None
    try:
        return (results := get())
    finally:
        if (results is None or any(map(is_failure, results))) and (note := on_failure.get()):
            note()


def run(load: Callable[[], None], request_id: str, note_failure: Callable[[], None]) -> bool:
    """Runs a load, and calls `note_failure` once if any of its gets fails. False if `load` raised."""
    token = on_failure.set(note_once := functools.cache(note_failure))
    try:
        load()
    except Exception:
        logger.exception("kv-patches: the load of request %r from the store failed", request_id)
        note_once()
        return False
    finally:
        on_failure.reset(token)
    return True


class ThreadLoads:
    """The loads of one receiving thread. Its worker sets `note_failure` when it has started the thread."""

    def __init__(self, thread: TransferThread) -> None:
        self.note_failure: Callable[[StoreJob], None] | None = None
        self._thread = thread

    def handle(self, load: Inner[None], req_meta: StoreJob) -> None:
        if (note := self.note_failure) is None:
            load(req_meta)
        elif not run(lambda: load(req_meta), req_meta.req_id, lambda: note(req_meta)):
            self._thread.set_finished_request(req_meta.req_id)


def blocks_of(load: StoreJob, block_sizes: Sequence[int]) -> Tables:
    cached = load.load_spec.vllm_cached_tokens if load.load_spec else 0
    return [table[cached // size :] for table, size in zip(tables_of(load), block_sizes, strict=False)]
