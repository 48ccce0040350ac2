"""Closes the path of a write that nobody can vouch for, by replacing the receiver's transfer engine.

A pull names the port of the engine that its sender writes through. Later pulls name a new engine. Once the
earlier ones have ended the old engine is closed, and nothing lands through it any more.

A connector that also sends keeps its engine for its own writes, and opens another for its pulls.
"""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator

from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.runtime import logger
from kv_patches.transfer.replaceable_engine import ReplaceableEngine, can_close


class ReceivingEngine(ReplaceableEngine):
    def register_memory(self, address: int, length: int, *more: object, **named: object) -> int:
        if more or named:  # A second engine would not get a vendor's arguments.
            self.can_be_replaced = False
            return int(self._call("register_memory", address, length, *more, **named))
        return self.batch_register_memory([address], [length])

    def unregister_memory(self, address: int) -> int:
        return self.batch_unregister_memory([address])


def _engine_for_pulls(connector: TransferEngineConnector) -> ReceivingEngine | None:
    """The transfer engine for this connector's pulls. None if that cannot be one that is replaceable."""
    if isinstance(connector.engine, ReceivingEngine):
        return connector.engine
    if not can_close(connector.protocol):
        return None
    # `type` would give that of a proxy.
    engine = ReceivingEngine(connector.engine.__class__)
    if engine.initialize(
        connector.host, "P2PHANDSHAKE", connector.protocol, connector.device_name
    ) or engine.register_memory(connector.base_ptr, connector.pool_size):
        logger.warning("kv-patches: a second transfer engine does not start, so pulls use the sender's own")
        return None
    return engine


class WritePaths:
    def __init__(self, connector: TransferEngineConnector) -> None:
        self._connector = weakref.ref(connector)
        self._changed, self._replacing = threading.Condition(), threading.Lock()
        self._pulls: Counter[int] = Counter()
        self._closed: set[int] = set()
        self._engine = _engine_for_pulls(connector)
        self._port: int = self._engine.get_rpc_port() if self._engine else connector.rpc_port

    @property
    def can_be_closed(self) -> bool:
        return self._engine is not None and self._engine.can_be_replaced

    @contextlib.contextmanager
    def open(self) -> Iterator[int]:
        """Gives the port for a pull, and keeps it open."""
        with self._changed:
            self._pulls[port := self._port] += 1
        try:
            yield port
        finally:
            with self._changed:
                self._pulls[port] -= 1
                self._changed.notify_all()

    def close(self, port: int) -> bool:
        """Whether it is closed."""
        with self._replacing:
            connector = self._connector()
            if port == self._port and connector is not None and not connector._closed:
                try:
                    self._replace(connector)
                except RuntimeError as error:
                    logger.warning("kv-patches: could not replace the transfer engine: %s", error)
            return port in self._closed

    def _replace(self, connector: TransferEngineConnector) -> None:
        engine, old = self._engine, self._port
        if not (engine and engine.can_be_replaced):
            return
        new = engine.replace()
        if engine is connector.engine:
            connector.rpc_port = new
        with self._changed:
            self._port = new
            self._changed.wait_for(lambda: not self._pulls[old])
        engine.close_old()
        self._closed.add(old)
