"""Mooncake's transfer engine, and the data path between two of them."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.verify.harness.mooncake.network import MooncakeNetwork

TRANSFER_TIMEOUT_S = 30
"""The default of `MC_TRANSFER_TIMEOUT`."""

_open_engines: "weakref.WeakValueDictionary[int, MemoryEngine]" = weakref.WeakValueDictionary()
"""By port. As in Mooncake, an engine listens until nothing refers to it."""


def engine_class(make: Callable[[], object]) -> dict[str, Any]:
    """What to put in the connector's module. From 0.36 it imports the class only when it needs it."""
    if hasattr(module, "_load_transfer_engine"):
        return {"_load_transfer_engine": lambda: make}
    return {"TransferEngine": make}


class DataPath:
    """The way by which the writes of one server's workers leave it."""

    def __init__(self, network: MooncakeNetwork) -> None:
        self.network = network
        self.fails: Callable[[], bool] = bool
        """Such a write moves nothing."""
        self.can_register = True
        self.is_dead = False
        self.stalled_until, self.gives_up_s = 0.0, float(TRANSFER_TIMEOUT_S)

    def stall(self, seconds: float, gives_up_s: float = TRANSFER_TIMEOUT_S) -> None:
        """The writes of that time land at its end. One that has to wait for `gives_up_s` returns -1 first.

        Mooncake returns -1 before its timeout if one descriptor fails, and the others go on.
        """
        self.stalled_until, self.gives_up_s = self.network.loop.time() + seconds, gives_up_s


class MemoryEngine:
    def __init__(self, path: DataPath) -> None:
        self._path, self._port = path, next(path.network.numbers)
        self._regions: dict[int, int] = {}
        _open_engines[self._port] = self

    def initialize(self, hostname: str, metadata_server: str, protocol: str, device_name: str) -> int:
        self._is_tcp = protocol == "tcp"
        return 0

    def get_rpc_port(self) -> int:
        return self._port

    def batch_register_memory(self, addresses: Sequence[int], lengths: Sequence[int]) -> int:
        self._regions.update(zip(addresses, lengths, strict=True))
        return 0 if self._path.can_register else -1

    def batch_unregister_memory(self, addresses: Sequence[int]) -> int:
        for address in addresses:
            del self._regions[address]
        return 0

    def batch_transfer_sync_write(self, session: str, *descriptors: Sequence[int]) -> int:
        path, port = self._path, int(session.rpartition(":")[2])
        loop = path.network.loop
        if path.is_dead or path.fails() or port not in _open_engines or not _open_engines[port]._regions:
            return -1
        stalled_s = path.stalled_until - loop.time()
        if stalled_s <= 0:
            _land(path, port, self._is_tcp, descriptors)
            return 0
        loop.call_later(stalled_s, _land, path, port, self._is_tcp, descriptors)
        loop.blocked_s = min(stalled_s + 1e-6, path.gives_up_s)
        return 0 if stalled_s < path.gives_up_s else -1


def _land(path: DataPath, port: int, is_tcp: bool, descriptors: Sequence[Sequence[int]]) -> None:
    """TCP delivers what a dead process has sent, and checks the registration only as a write begins."""
    if (target := _open_engines.get(port)) and (is_tcp or (target._regions and not path.is_dead)):
        for source, destination, length in zip(*descriptors, strict=True):
            ctypes.memmove(int(destination), int(source), int(length))
