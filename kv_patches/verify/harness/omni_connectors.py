"""vllm-omni's real connectors, in one process, over real ZMQ on loopback and real shared memory.

Mooncake listens on every interface and may not be installed, so its engine is scripted: a write is a
copy within this process, which a test can hold up.
"""

import contextlib
import ctypes
import itertools
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any, ClassVar
from unittest import mock

from vllm_omni.distributed.omni_connectors.connectors import mooncake_store_connector as store_module
from vllm_omni.distributed.omni_connectors.connectors import (
    mooncake_transfer_engine_connector as engine_module,
)
from vllm_omni.distributed.omni_connectors.connectors.shm_connector import SharedMemoryConnector

from kv_patches.verify.harness.host import free_port

EDGE = ("0", "1")
KIB = 1024


class ScriptedEngine:
    _ports = itertools.count(1)
    _open: ClassVar[weakref.WeakValueDictionary[int, object]] = weakref.WeakValueDictionary()
    """As with Mooncake, an engine closes when its last reference goes."""

    def __init__(self) -> None:
        self._port = next(self._ports)
        self._open[self._port] = self
        self.late: list[Callable[[], object]] = []
        """The writes that have returned an error, and that can still land."""
        self.writing = threading.Event()
        self.may_write = threading.Event()
        self.may_write.set()
        self.written = threading.Event()
        self.result = 0
        self.spun = False
        """The blocking write was called, in which the real engine polls without a pause."""
        self._numbers = itertools.count(1)
        self._ended: dict[int, int] = {}

    def initialize(self, *_: object) -> int:
        return 0

    register_memory = unregister_memory = batch_register_memory = batch_unregister_memory = initialize

    def get_rpc_port(self) -> int:
        return self._port

    def batch_transfer_sync_write(self, peer: str, sources: Any, targets: Any, lengths: Any) -> int:
        self.spun = True
        return self._write(peer, sources, targets, lengths)

    def batch_transfer_async_write(self, peer: str, sources: Any, targets: Any, lengths: Any) -> int:
        batch = next(self._numbers)
        in_thread(lambda: self._ended.update({batch: self._write(peer, sources, targets, lengths)}))
        return batch

    def transfer_check_status(self, batch: int) -> int:
        if batch not in self._ended:
            return 0
        return 1 if self._ended.pop(batch) == 0 else -1

    def get_batch_transfer_status(self, batches: list[int]) -> int:
        """As Mooncake's does once the time limit has passed."""
        return 0 if all(self.transfer_check_status(batch) == 1 for batch in batches) else -1

    def _write(self, peer: str, sources: Any, targets: Any, lengths: Any) -> int:
        def land() -> int:
            if int(peer.rpartition(":")[2]) not in self._open:
                return -1
            for source, target, length in zip(sources, targets, lengths, strict=True):
                ctypes.memmove(target, source, length)
            return 0

        self.writing.set()
        self.may_write.wait(30)
        if self.result:
            self.late.append(land)
        result = self.result or land()
        self.written.set()
        return result


class ScriptedStore:
    def __init__(self) -> None:
        self.result = 0

    def setup(self, *_: object) -> int:
        return 0

    close = setup

    def put(self, *_: object) -> int:
        return self.result


def engine_config(role: str, pool_bytes: int, **more: Any) -> dict[str, Any]:
    return {
        "role": role,
        "host": "127.0.0.1",
        "zmq_port": free_port(),
        "protocol": "tcp",
        "memory_pool_size": pool_bytes,
        # Plain "cpu" pins the memory, which needs a driver.
        "memory_pool_device": "cpu:0",
        **more,
    }


def address_of(sender: Any) -> dict[str, Any]:
    """Partial metadata."""
    return {"source_host": sender.host, "source_port": sender.zmq_port}


def pool_in_use(connector: Any) -> int:
    return connector.pool_size - sum(size for _, size in connector.allocator.free_blocks)


def received(result: Any) -> Any:
    """The payload of a `get`, with a raw one as bytes."""
    if result is None:
        return None
    if not isinstance(result[0], engine_module.ManagedBuffer):
        return result[0]
    with result[0] as buffer:
        return buffer.to_bytes()


def shorten_timeouts(receiver: Any, seconds: float) -> None:
    """They are constants in the connector."""
    get_socket = receiver._get_req_socket
    receiver._get_req_socket = lambda address, timeout_ms: get_socket(address, int(seconds * 1000))


def eventually(condition: Callable[[], object], seconds: float = 10.0) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def in_thread(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread


class Rig(contextlib.AbstractContextManager["Rig"]):
    """Makes connectors, and at its end closes them and removes the files that carry its `tag`."""

    def __init__(self) -> None:
        self.tag = f"kvp{uuid.uuid4().hex[:12]}"
        self.closing: list[threading.Thread] = []
        self._connectors: list[Any] = []
        self._engines: list[ScriptedEngine] = []

    def sender(self, pool_bytes: int = 256 * KIB, **config: Any) -> Any:
        return self._transfer_engine(engine_config("sender", pool_bytes, **config))

    def receiver(self, pool_bytes: int = 256 * KIB, **config: Any) -> Any:
        return self._transfer_engine(engine_config("receiver", pool_bytes, **config))

    def _transfer_engine(self, config: dict[str, Any]) -> Any:
        with mock.patch.object(engine_module, "TransferEngine", ScriptedEngine):
            connector = self.adopt(engine_module.MooncakeTransferEngineConnector(config))
        if connector.can_put:
            self._engines.append(connector.engine)
        return connector

    def shared_memory(self) -> Any:
        return self.adopt(SharedMemoryConnector({"stage_id": 0}))

    def store(self) -> Any:
        with mock.patch.object(store_module, "MooncakeDistributedStore", ScriptedStore):
            return self.adopt(store_module.MooncakeStoreConnector({}))

    def adopt(self, connector: Any) -> Any:
        self._connectors.append(connector)
        return connector

    def files(self) -> list[str]:
        return sorted(name for name in os.listdir("/dev/shm") if self.tag in name)

    def __exit__(self, *_: object) -> None:
        for engine in self._engines:
            engine.may_write.set()
        for connector in self._connectors:
            # A sender takes up to a second to close, and a stock receiver may never.
            self.closing.append(in_thread(connector.close))
            if isinstance(connector, SharedMemoryConnector):
                self.closing[-1].join(5)
        for name in self.files():
            os.unlink(f"/dev/shm/{name}")
