"""Notices each load from a store that fails, whatever the connector makes of it.

1. If any get of a load fails, or the load raises, the whole load has failed. The connector may have given
   up on the rest, and each rank starts at another block.
2. The blocks that the request had from the prefix cache are not part of the load. Others may be using them.
3. The failure is noted before the load is marked as finished, and it is always so marked.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Protocol

from kv_patches.runtime import logger, wrap
from kv_patches.transfer.stores.engine import StoreJob, Tables, tables_of

Results = Sequence[int] | None
_on_failure: ContextVar[Callable[[], None] | None] = ContextVar("on_failure", default=None)
"""For the load that this thread is running."""


class LoadingThread(Protocol):
    def set_finished_request(self, req_id: str) -> None: ...


def any_negative(results: Results) -> bool:
    return results is None or any(result < 0 for result in results)


def any_but_zero(results: Results) -> bool:
    return results is None or any(results)


def watch(client: object, name: str, has_failed: Callable[[Results], bool]) -> None:
    """Wraps the client's get, whose method is `name`, so that a failure reaches the running load."""

    def get(inner: Callable[..., Results], *args: object, **kwargs: object) -> Results:
        results = None
        try:
            return (results := inner(*args, **kwargs))
        finally:
            if has_failed(results) and (note := _on_failure.get()):
                note()

    wrap(client, name, get)


def run(load: Callable[[], None], request_id: str, note_failure: Callable[[], None]) -> bool:
    """Runs a load, and calls `note_failure` once if any of its gets fails. False if `load` raised."""
    note_once = functools.cache(note_failure)
    token = _on_failure.set(note_once)
    try:
        load()
    except Exception:
        logger.exception("kv-patches: the load of request %r from the store failed", request_id)
        note_once()
        return False
    finally:
        _on_failure.reset(token)
    return True


def follow(thread: LoadingThread, note_failure: Callable[[StoreJob], None]) -> None:
    def handle(load: Callable[[StoreJob], None], req_meta: StoreJob) -> None:
        if not run(lambda: load(req_meta), req_meta.req_id, lambda: note_failure(req_meta)):
            thread.set_finished_request(req_meta.req_id)

    wrap(thread, "_handle_request", handle)


def blocks_of(load: StoreJob, block_sizes: Sequence[int]) -> Tables:
    cached = load.load_spec.vllm_cached_tokens if load.load_spec else 0
    return [table[cached // size :] for table, size in zip(tables_of(load), block_sizes, strict=False)]
