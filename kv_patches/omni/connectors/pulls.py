"""When the buffer of a failed pull may be used again.

A pull that was never sent, or was refused promptly, frees its buffer at once. Any other failure
holds the buffer, and a thread waits for the sender, for as long as it stays connected:

- It reports the write done: the buffer is freed.
- It reports an error and does not have the key: it never wrote, since a sender keeps the key of a
  failed write. The buffer is freed.
- It reports another error, or the connection or the connector closes: Mooncake does not cancel a
  write that it has given up on, so the buffer is freed after LINGER_S.

A sender with a held buffer must answer a query before it is offered another, so one that has
stalled cannot drain the pool.
"""

import contextlib
import math
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq

from kv_patches.omni.connectors.holds import Holds
from kv_patches.omni.connectors.lines import Line, Lines
from kv_patches.runtime import Intervention

PROMPT_S = 2.0
"""An error that comes sooner is not Mooncake giving up on a slow write, which takes 5 s at least."""
LINGER_S = 300.0
QUERY_TIMEOUT_S = 5.0

_counting = threading.Lock()


def _linger() -> None:
    time.sleep(LINGER_S)


@dataclass
class Pool:
    memory: object
    """Keeps the memory mapped, even after the connector closes."""
    base_address: int
    holds: Holds


@dataclass
class Pulls:
    wire: Any
    """The connector's module, for its messages."""
    lines: Lines
    pool: Pool
    unsettled: Counter[str]
    """How many buffers are held for each sender."""
    held: Intervention

    def ask(self, address: str, message: bytes, timeout_s: float) -> bytes:
        start = time.monotonic()
        if address in self.unsettled:
            self.lines.query(address, self._query_for(message), min(timeout_s, QUERY_TIMEOUT_S))
        line = self.lines.send(address, message, start + timeout_s)
        try:
            reply = line.receive(start + timeout_s)
        except BaseException:
            self._hold(line, message, None)
            raise
        if reply == self.wire.TRANS_DONE or time.monotonic() - start < PROMPT_S:
            self.lines.give_back(line)
        else:
            self._hold(line, message, reply)
        return reply

    def _decode(self, message: bytes) -> Any:
        return msgspec.msgpack.decode(message, type=self.wire.MooncakeAgentMetadata)

    def _query_for(self, message: bytes) -> bytes:
        query = self.wire.QueryRequest(request_id=self._decode(message).request_id)
        return self.wire.QUERY_INFO + msgspec.msgpack.encode(query)

    def _hold(self, line: Line, message: bytes, reply: bytes | None) -> None:
        pull = self._decode(message)
        offset = pull.dst_addrs[0] - self.pool.base_address
        self.pool.holds.begin(offset)
        with _counting:
            self.unsettled[line.address] += 1
        self.held.record("%r, pulled from %s", pull.request_id, line.address)

        def settle() -> None:
            with contextlib.closing(line):
                over = self._write_is_over(line, message, reply)
            if not over:
                _linger()
            with _counting:
                self.unsettled -= Counter([line.address])
            self.pool.holds.end(offset)

        threading.Thread(target=settle, name="kv-patches-late-write", daemon=True).start()

    def _write_is_over(self, line: Line, message: bytes, reply: bytes | None) -> bool:
        try:
            reply = reply or line.receive(math.inf)
            if reply != self.wire.TRANS_ERROR:
                return reply == self.wire.TRANS_DONE
            line.send(self._query_for(message))
            return line.receive(math.inf) == self.wire.INFO_NOT_FOUND
        except zmq.ZMQError:
            return False
