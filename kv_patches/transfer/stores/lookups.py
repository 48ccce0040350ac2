"""Keeps the engine going while a store does not answer.

The scheduler asks a worker for each request's hit, and the worker asks the store. Until that answers,
no step is planned for any request.

1. A lookup that is not answered within `lookup_timeout_s` is a miss.
2. So is every other, at once, until that answer has come. It is then thrown away.
3. After three such lookups in a row, the store is not asked for half a minute.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from kv_patches.runtime import Forwarder, Inner, Intervention, logger

UNANSWERED = Intervention(
    "unanswered_lookups", "Lookups that counted as misses, since the store did not answer"
)
OPTION, DEFAULT_SECONDS = "lookup_timeout_s", 1.0
"""The newest vLLM's."""
TRIES, PAUSE_SECONDS = 3, 30.0
_NO_HIT = bytes(4)
_LONGEST_POLL_MS = 2**31 - 1


class LookupSocket(Forwarder):
    """Stands for ZeroMQ's REQ socket, which must take the answer to one message before it sends the next.

    The client sends a lookup in several frames, and a reset in one. A reset takes as long as it takes.
    """

    def __init__(self, socket: Any, seconds: float) -> None:
        super().__init__(socket)
        self._socket, self._seconds = socket, seconds
        self._receive: Callable[[], bytes] = socket.recv
        self._owes_answer = False
        self._timeouts = 0
        self._paused_until = -math.inf

    def send(self, data: bytes) -> None:
        if self._owes_answer:
            self._drop_answer()
        self._socket.send(data)
        self._receive = self._socket.recv

    def send_multipart(self, frames: Sequence[bytes], **options: object) -> None:
        if self._owes_answer and self._socket.poll(0):
            self._drop_answer()
        if self._owes_answer or time.monotonic() < self._paused_until:
            self._receive = self._miss
        else:
            self._socket.send_multipart(frames, **options)
            self._receive = self._hit_in_time

    def recv(self) -> bytes:
        return self._receive()

    def _drop_answer(self) -> None:
        self._socket.recv()
        self._owes_answer = False

    def _hit_in_time(self) -> bytes:
        if self._socket.poll(math.ceil(min(1000 * self._seconds, _LONGEST_POLL_MS))):
            self._timeouts = 0
            return self._socket.recv()
        self._owes_answer = True
        self._timeouts += 1
        if self._timeouts >= TRIES:
            self._paused_until = time.monotonic() + PAUSE_SECONDS
        logger.warning(
            "kv-patches: the KV store did not answer a lookup within %g s (%s). Requests are computed "
            "without it until it does.",
            self._seconds,
            OPTION,
        )
        return self._miss()

    def _miss(self) -> bytes:
        UNANSWERED.record("a request does not wait for the store")
        return _NO_HIT


def timeout(options: dict[str, Any]) -> float:
    """The `lookup_timeout_s` option. A bad value gives the default, since stock would ignore it."""
    seconds = options.get(OPTION, DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if float(str(seconds)) > 0:
            return float(seconds)
    logger.warning(
        "kv-patches: %s must be a positive number, not %r. Using %g.", OPTION, seconds, DEFAULT_SECONDS
    )
    return DEFAULT_SECONDS


def connect(init: Inner[None], client: Any, vllm_config: Any) -> None:
    init(vllm_config)
    seconds = timeout(vllm_config.kv_transfer_config.kv_connector_extra_config)
    client.socket = LookupSocket(client.socket, seconds)
