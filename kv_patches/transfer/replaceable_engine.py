"""A stand-in for Mooncake's `TransferEngine` that can close the engine behind it, and go on with a new one.

Mooncake cancels no transfer. A synchronous call returns -1 at its timeout, or when one descriptor fails, and
the rest goes on. Over TCP, even what a closed socket or a dead process has sent may still arrive. So only the
owner of the memory can be sure that nothing lands any more: it closes the engine that the transfer went
through. That closes the engine's listener and connections, and revokes its RDMA keys.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_CLOSABLE_PROTOCOLS = ("tcp", "rdma")
_NVLINK_VARIABLES = ("MC_FORCE_MNNVL", "MC_INTRANODE_NVLINK")
"""With these, a peer maps the memory itself, whatever the protocol, and keeps it mapped."""
_LENDING_METHODS = ("get_engine", "get_engine_ptr")
"""A store that has borrowed the engine keeps it open."""


def can_close(protocol: str) -> bool:
    """Whether closing an engine stops the writes that go through it."""
    return protocol in _CLOSABLE_PROTOCOLS and not os.environ.keys() & _NVLINK_VARIABLES


class _OpenEngine:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.regions: dict[int, int] = {}
        self.calls = 0

    def register(self, addresses: Sequence[int], lengths: Sequence[int]) -> int:
        result: int = self.engine.batch_register_memory(addresses, lengths)
        if result == 0:
            self.regions.update(zip(addresses, lengths, strict=True))
        return result

    def unregister(self, addresses: Sequence[int]) -> int:
        for address in addresses:
            self.regions.pop(address, None)
        result: int = self.engine.batch_unregister_memory(addresses)
        return result


class ReplaceableEngine:
    """Any thread may use it. Each `replace` is followed by a `close_old`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._current = make, _OpenEngine(make())
        self._old: _OpenEngine | None = None
        self._calls, self._registering = threading.Condition(), threading.Lock()
        self._used_ports: set[int] = set()
        self.protocol, self.can_be_replaced = "", False

    def __getattr__(self, name: str) -> Any:
        """A caller may keep the method, so it must not refer to an engine."""
        if not callable(found := getattr(self._current.engine, name)):
            return found
        return functools.partial(self._call, name)

    def _call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        self.can_be_replaced &= name not in _LENDING_METHODS
        with self._in_use() as opened:
            return getattr(opened.engine, name)(*args, **kwargs)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[_OpenEngine]:
        with self._calls:
            opened = self._current
            opened.calls += 1
        try:
            yield opened
        finally:
            with self._calls:
                opened.calls -= 1
                self._calls.notify_all()

    def initialize(self, hostname: str, metadata_server: str, protocol: str, *others: object) -> Any:
        self._arguments, self.protocol = (hostname, metadata_server, protocol, *others), protocol
        self.can_be_replaced = can_close(protocol)
        return self._current.engine.initialize(*self._arguments)

    def batch_register_memory(self, addresses: Sequence[int], lengths: Sequence[int]) -> int:
        with self._registering:
            return self._current.register(addresses, lengths)

    def batch_unregister_memory(self, addresses: Sequence[int]) -> int:
        with self._registering:
            if self._old and (shared := [each for each in addresses if each in self._old.regions]):
                self._old.unregister(shared)
            return self._current.unregister(addresses)

    def replace(self) -> int:
        """Opens a second engine on the same memory, gives it all later calls, and returns its port."""
        with self._registering:
            self._used_ports.add(self._current.engine.get_rpc_port())
            new, regions = _OpenEngine(self._make()), self._current.regions
            if new.engine.initialize(*self._arguments):
                raise RuntimeError("a second Mooncake transfer engine does not start")
            port: int = new.engine.get_rpc_port()
            if port in self._used_ports:
                raise RuntimeError(
                    f"Mooncake has picked port {port} again, and peers remember its last owner"
                )
            if regions and new.register(list(regions), list(regions.values())):
                raise RuntimeError("a second Mooncake transfer engine cannot register the KV cache")
            with self._calls:
                self._old, self._current = self._current, new
            return port

    def close_old(self) -> None:
        """Waits for the calls that it still runs. Mooncake then holds the GIL for about a second."""
        old = self._old
        assert old
        with self._calls:
            self._calls.wait_for(lambda: not old.calls)
        with self._registering:
            if old.regions:
                old.unregister(list(old.regions))
            self._old = None
        # Mooncake has no method for it: an engine closes when its last reference goes.
        engine, old.engine = weakref.ref(old.engine), None
        if engine() is not None:
            self.can_be_replaced = False
            raise RuntimeError("something else refers to the Mooncake transfer engine, so it stays open")
