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
from typing import Generic, TypeVar

from kv_patches.runtime import logger

Sender = tuple[str, int]
Payload = TypeVar("Payload")

FIRST_PAUSE_S = 0.001
LONGEST_PAUSE_S = 0.25
IDLE_S = 5.0


@dataclass
class _Fetch:
    key: str
    due: float = 0.0
    pause: float = FIRST_PAUSE_S


class _SenderQueue:
    def __init__(self, lock: threading.Lock) -> None:
        self.fetches: dict[str, _Fetch] = {}
        self.changed = threading.Condition(lock)


class PayloadFetcher(Generic[Payload]):
    def __init__(
        self,
        get: Callable[[Sender, str], Payload | None],
        deliver: Callable[[str, Payload], None],
        idle_s: float = IDLE_S,
    ) -> None:
        """`get` returns None until the sender has the key. `deliver` gets a request's id and payload."""
        self._get, self._deliver, self._idle_s = get, deliver, idle_s
        self._lock = threading.Lock()
        self._queues: dict[Sender, _SenderQueue] = {}
        self._senders: dict[str, Sender] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._senders

    def start(self, request_id: str, sender: Sender, key: str) -> None:
        """Does nothing for a request that has been started and not forgotten."""
        with self._lock:
            if request_id in self._senders:
                return
            self._senders[request_id] = sender
            if sender not in self._queues:
                self._queues[sender] = _SenderQueue(self._lock)
                threading.Thread(
                    target=self._serve, args=(sender,), name="kv-patches-fetch", daemon=True
                ).start()
            self._queues[sender].fetches[request_id] = _Fetch(key)
            self._queues[sender].changed.notify()

    def forget(self, request_id: str) -> None:
        with self._lock:
            sender = self._senders.pop(request_id, None)
            if sender in self._queues:
                self._queues[sender].fetches.pop(request_id, None)

    def close(self) -> None:
        with self._lock:
            self._idle_s = 0
            self._senders.clear()
            for queue in self._queues.values():
                queue.fetches.clear()
                queue.changed.notify()

    def _serve(self, sender: Sender) -> None:
        while due := self._next(sender):
            self._try(sender, *due)

    def _try(self, sender: Sender, request_id: str, fetch: _Fetch) -> None:
        try:
            if (payload := self._get(sender, fetch.key)) is not None:
                with self._lock:
                    self._queues[sender].fetches.pop(request_id, None)
                self._deliver(request_id, payload)
        except Exception:
            logger.exception("kv-patches: fetching %r from %r failed", fetch.key, sender)
            fetch.pause = LONGEST_PAUSE_S
        fetch.due, fetch.pause = time.monotonic() + fetch.pause, min(fetch.pause * 1.25, LONGEST_PAUSE_S)

    def _next(self, sender: Sender) -> tuple[str, _Fetch] | None:
        """Waits for the sender's next fetch to be due. None once it has been idle for long enough."""
        with self._lock:
            queue = self._queues[sender]
            while (
                queue.changed.wait_for(lambda: queue.fetches or not self._idle_s, self._idle_s)
                and queue.fetches
            ):
                request_id, fetch = min(queue.fetches.items(), key=lambda item: item[1].due)
                if (remaining := fetch.due - time.monotonic()) <= 0:
                    return request_id, fetch
                queue.changed.wait(remaining)
            del self._queues[sender]
            return None
