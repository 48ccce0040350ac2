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
IDLE_S = 5.0


@dataclass
class _Pull:
    key: str
    due: float = 0.0
    pause: float = FIRST_PAUSE_S


class _Lane:
    def __init__(self, lock: threading.Lock) -> None:
        self.pulls: dict[str, _Pull] = {}
        self.changed = threading.Condition(lock)


class Pulls:
    def __init__(
        self, fetch: Callable[[Sender, str], Any], deliver: Callable[[str, Any], None], idle_s: float = IDLE_S
    ) -> None:
        """`fetch` returns None until the sender has the key. `deliver` gets a request's id and payload."""
        self._fetch, self._deliver, self._idle_s = fetch, deliver, idle_s
        self._lock = threading.Lock()
        self._lanes: dict[Sender, _Lane] = {}
        self._senders: dict[str, Sender] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._senders

    def start(self, request_id: str, sender: Sender, key: str) -> None:
        """Does nothing for a request that has been started and not forgotten."""
        with self._lock:
            if request_id in self._senders:
                return
            self._senders[request_id] = sender
            if sender not in self._lanes:
                self._lanes[sender] = _Lane(self._lock)
                threading.Thread(
                    target=self._serve, args=(sender,), name="kv-patches-pull", daemon=True
                ).start()
            self._lanes[sender].pulls[request_id] = _Pull(key)
            self._lanes[sender].changed.notify()

    def forget(self, request_id: str) -> None:
        with self._lock:
            sender = self._senders.pop(request_id, None)
            if sender in self._lanes:
                self._lanes[sender].pulls.pop(request_id, None)

    def close(self) -> None:
        with self._lock:
            self._idle_s = 0
            self._senders.clear()
            for lane in self._lanes.values():
                lane.pulls.clear()
                lane.changed.notify()

    def _serve(self, sender: Sender) -> None:
        while turn := self._next(sender):
            self._try(sender, *turn)

    def _try(self, sender: Sender, request_id: str, pull: _Pull) -> None:
        try:
            if (payload := self._fetch(sender, pull.key)) is not None:
                with self._lock:
                    self._lanes[sender].pulls.pop(request_id, None)
                self._deliver(request_id, payload)
        except Exception:
            logger.exception("kv-patches: fetching %r from %r failed", pull.key, sender)
            pull.pause = LONGEST_PAUSE_S
        pull.due, pull.pause = time.monotonic() + pull.pause, min(pull.pause * 1.25, LONGEST_PAUSE_S)

    def _next(self, sender: Sender) -> tuple[str, _Pull] | None:
        """Waits for the sender's next pull to be due. None once it has been idle for long enough."""
        with self._lock:
            lane = self._lanes[sender]
            while lane.changed.wait_for(lambda: lane.pulls or not self._idle_s, self._idle_s) and lane.pulls:
                request_id, pull = min(lane.pulls.items(), key=lambda item: item[1].due)
                if (remaining := pull.due - time.monotonic()) <= 0:
                    return request_id, pull
                lane.changed.wait(remaining)
            del self._lanes[sender]
            return None
