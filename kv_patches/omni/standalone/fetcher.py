"""Fetches payloads from any number of senders, some of which may be dead.

- Each sender has a thread of its own, so one that does not answer delays only its own requests.
- A sender is asked until it has the payload, or the request is forgotten. A payload may come a
  little after its handle, so the first tries are close together.
- Nothing is kept for a forgotten request, and an idle sender's thread ends.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kv_patches.runtime import logger

Sender = tuple[str, int]

FIRST_PAUSE_S = 0.001
LONGEST_PAUSE_S = 0.25


@dataclass
class _Fetch:
    key: str
    due: float = 0.0
    pause: float = FIRST_PAUSE_S


class PayloadFetcher:
    def __init__(self, get: Callable[[Sender, str], Any], deliver: Callable[[str, Any], None]) -> None:
        """`get` returns None until the sender has the key. `deliver` gets a request's id and payload."""
        self._get, self._deliver = get, deliver
        self._changed = threading.Condition()
        self._fetches: dict[Sender, dict[str, _Fetch]] = {}
        self._senders: dict[str, Sender] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._senders

    def start(self, request_id: str, sender: Sender, key: str) -> None:
        """Does nothing for a request that has been started and not forgotten."""
        with self._changed:
            if request_id in self._senders:
                return
            self._senders[request_id] = sender
            if sender not in self._fetches:
                threading.Thread(
                    target=self._serve, args=(sender,), name="kv-patches-fetch", daemon=True
                ).start()
            self._fetches.setdefault(sender, {})[request_id] = _Fetch(key)
            self._changed.notify_all()

    def forget(self, *request_ids: str) -> None:
        with self._changed:
            for request_id in filter(self.__contains__, request_ids):
                self._fetches.get(self._senders.pop(request_id), {}).pop(request_id, None)

    def close(self) -> None:
        self.forget(*self._senders)

    def _serve(self, sender: Sender) -> None:
        while due := self._next(sender):
            request_id, fetch = due
            try:
                if (payload := self._get(sender, fetch.key)) is not None:
                    with self._changed:
                        self._fetches[sender].pop(request_id, None)
                    self._deliver(request_id, payload)
            except Exception:
                logger.exception("kv-patches: fetching %r from %r failed", fetch.key, sender)
                fetch.pause = LONGEST_PAUSE_S
            fetch.due, fetch.pause = time.monotonic() + fetch.pause, min(fetch.pause * 1.25, LONGEST_PAUSE_S)

    def _next(self, sender: Sender) -> tuple[str, _Fetch] | None:
        """Waits for the sender's next fetch to be due. None once it has no more."""
        with self._changed:
            while fetches := self._fetches[sender]:
                request_id, fetch = min(fetches.items(), key=lambda item: item[1].due)
                if (remaining := fetch.due - time.monotonic()) <= 0:
                    return request_id, fetch
                self._changed.wait(remaining)
            del self._fetches[sender]
            return None
