"""When the buffer of a failed pull may be used again.

A pull that was never sent, or whose key the sender promptly says it lacks, frees its buffer at once. So does
any prompt error where the write's path cannot be closed. Any other failure holds the buffer, and a thread
waits for the sender, for as long as it stays connected:

- It reports the write done: the buffer is freed.
- It reports an error and does not have the key: it never wrote, since a sender keeps the key of a
  failed write. The buffer is freed.
- It reports another error, or the connection or the connector closes: Mooncake does not cancel a
  write that it has given up on, so the buffer is freed once `write_paths` has closed the write's path.
  That is tried every LINGER_S. If the transport's paths cannot be closed, the buffer is never used again.

A sender with a held buffer must answer a query before it is offered another, so one that has
stalled cannot drain the pool.
"""

import contextlib
import math
import threading
import time
import weakref
from collections import Counter

import msgspec
import zmq
from vllm_omni.distributed.omni_connectors.connectors import mooncake_transfer_engine_connector as module

from kv_patches.omni.connectors.blocks_in_use import BlocksInUse
from kv_patches.omni.connectors.connections import SenderConnection, SenderConnections
from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.omni.connectors.write_paths import WritePaths
from kv_patches.runtime import Intervention, logger, state_of

PROMPT_S = 2.0
"""An error that comes sooner is not Mooncake giving up on a slow write, which takes 5 s at least."""
LINGER_S = 300.0

_pools_in_danger: list[object] = []
"""A write may land in these at any time, so they stay mapped until the process ends."""


def _linger() -> None:
    time.sleep(LINGER_S)


class FailedPulls:
    def __init__(self, connector: TransferEngineConnector, counter: Intervention) -> None:
        self._counter = counter
        self._connections = state_of(connector, SenderConnections)
        self._blocks = state_of(connector.allocator, BlocksInUse)
        self._base_address, self._pool = connector.base_ptr, weakref.ref(connector.pool)
        self._paths = WritePaths(connector)
        self._lock = threading.Lock()
        self._held_by_sender: Counter[str] = Counter()

    def pull(self, address: str, message: bytes, timeout_s: float) -> bytes:
        if address in self._held_by_sender:
            self._connections.ask(address, self._query_for(message), timeout_s)
        with self._paths.open() as port:
            # The engine may have been replaced since the connector wrote the message.
            pull = self._decode(message)
            pull.remote_port = port
            return self._pull(address, msgspec.msgpack.encode(pull), timeout_s)

    def _pull(self, address: str, message: bytes, timeout_s: float) -> bytes:
        start, pool = time.monotonic(), self._pool()
        connection = self._connections.send(address, message, start + timeout_s)
        try:
            reply = connection.receive(start + timeout_s)
        except BaseException:
            self._hold(pool, connection, message, None)
            raise
        is_prompt = time.monotonic() - start < PROMPT_S
        if reply == module.TRANS_DONE or (is_prompt and not self._may_have_written(connection, message)):
            self._connections.give_back(connection)
        else:
            self._hold(pool, connection, message, reply)
        return reply

    def _may_have_written(self, connection: SenderConnection, message: bytes) -> bool:
        """After a prompt error. Over TCP, the bytes that the sender has given to its socket still arrive."""
        if not self._paths.can_be_closed:
            return False
        try:
            answer = self._connections.ask(connection.address, self._query_for(message), PROMPT_S)
        except zmq.ZMQError:
            return True
        return bool(answer != module.INFO_NOT_FOUND)

    def _decode(self, message: bytes) -> module.MooncakeAgentMetadata:
        return msgspec.msgpack.decode(message, type=module.MooncakeAgentMetadata)

    def _query_for(self, message: bytes) -> bytes:
        query = module.QueryRequest(request_id=self._decode(message).request_id)
        return module.QUERY_INFO + msgspec.msgpack.encode(query)

    def _hold(self, pool: object, connection: SenderConnection, message: bytes, reply: bytes | None) -> None:
        pull = self._decode(message)
        offset = pull.dst_addrs[0] - self._base_address
        self._blocks.begin(offset)
        with self._lock:
            self._held_by_sender[connection.address] += 1
        self._counter.record("%r, pulled from %s", pull.request_id, connection.address)

        def release() -> None:
            """Its reference to the pool keeps the memory mapped, even after the connector closes."""
            with contextlib.closing(connection):
                over = self._write_is_over(connection, message, reply)
            while not (over or self._paths.close(pull.remote_port)):
                if not self._paths.can_be_closed:
                    _pools_in_danger.append(pool)
                    logger.error(
                        "kv-patches: %d bytes of the pool stay out of use, since a failed write from %s may "
                        "still land and its path cannot be closed. A restart of this stage gets them back.",
                        pull.lengths[0],
                        connection.address,
                    )
                    return
                _linger()
            with self._lock:
                self._held_by_sender -= Counter([connection.address])
            self._blocks.end(offset)

        threading.Thread(target=release, name="kv-patches-late-write", daemon=True).start()

    def _write_is_over(self, connection: SenderConnection, message: bytes, reply: bytes | None) -> bool:
        try:
            reply = reply or connection.receive(math.inf)
            if reply != module.TRANS_ERROR:
                return reply == module.TRANS_DONE
            connection.send(self._query_for(message))
            return connection.receive(math.inf) == module.INFO_NOT_FOUND
        except zmq.ZMQError:
            return False
