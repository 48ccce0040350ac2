"""What the two stores' simulations share."""

import contextlib
import json
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import zmq
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import state_of, wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.simulation import CacheOptions, CacheSimulation, StoredBlock
from kv_patches.verify.harness.simulation import Scenario
from kv_patches.verify.harness.stores.client import ScriptedMooncake
from kv_patches.verify.harness.stores.threads import ThreadTurns

_IN_SCHEDULER = ("load_specs", "_request_trackers", "_unfinished_requests", "_pinned_saves")
_IN_ASCENDS_SCHEDULER = ("_loading_req_ids", "_delayed_free_req_ids", "sending_blocks")


class StoreSimulation(CacheSimulation):
    """A context manager, which ends the connector's threads. `run` alone does that too."""

    protocol = "tcp"

    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        self.store = ScriptedMooncake(options, Random(scenario.seed), lambda: self.peer.tick)
        self.outage = range(0)
        """The ticks in which the store has no master."""
        self.must_forget = True
        """Whether it is a fault that the connector remembers a request which has ended."""
        self._threads: list[ThreadTurns] = []
        self._entered = 0
        with contextlib.ExitStack() as self._stack:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory())
            settings = Path(folder, "store.json")
            settings.write_text(json.dumps({"protocol": self.protocol}))
            client = SimpleNamespace(MooncakeDistributedStore=lambda: self.store, ReplicateConfig=mock.Mock)
            for context in (
                mock.patch.dict(os.environ, MOONCAKE_CONFIG_PATH=str(settings), VLLM_RPC_BASE_PATH=folder),
                stand_in("mooncake.store", client),
                wrap(SaveHolds, "wait", self._wait_for_saves),
                wrap(zmq.Context, "socket", self._open_socket),
            ):
                self._stack.enter_context(context)
            self.script(self._stack)
            with (
                wrap(KVConnectorFactory, "create_connector", _for_its_stage),
                wrap(threading.Thread, "start", self._start_thread),
            ):
                super().__init__(scenario, options)
            if client := self.cache.connector_scheduler.client:
                self._stack.callback(client.close)
            self._stack = self._stack.pop_all()

    def script(self, stack: contextlib.ExitStack) -> None:
        """What else the connector needs of a device or a transport, for as long as the simulation lasts."""

    def __enter__(self) -> Any:
        self._entered += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._entered -= 1
        if not self._entered:
            self._stack.close()

    def run(self) -> "StoreSimulation":
        with self:
            super().run()
        return self

    def step(self) -> None:
        self.store.has_master = self.tick not in self.outage
        try:
            super().step()
        finally:
            self.loaded_blocks, self.failed_copies = self.store.loaded, self.store.failed_loads
        if not self.server.has_work:
            self._run_threads(is_hurried=True)

    def new_blocks(self) -> Iterator[StoredBlock]:
        puts, self.store.puts = self.store.puts, []
        for key, pieces in puts:
            tokens, stage, group = self.prefix(bytes.fromhex(key.rpartition("@")[2])), *_place(key)
            for layer in (layer for at, layer in self.workers[stage][1] if at == group):
                yield StoredBlock(tokens, _block_among(pieces, layer.cache))

    def leak(self) -> str | None:
        if self.scheduler.requests:
            return f"the blocks of the requests {sorted(self.scheduler.requests)}"
        state = vars(self.cache.connector_scheduler)
        kept = [name for name in (*_IN_SCHEDULER, *_IN_ASCENDS_SCHEDULER) if state.get(name)]
        for connector, _ in self.workers:
            worker = connector.connector_worker
            for owner in filter(None, (worker, worker.kv_send_thread, vars(worker).get("kv_recv_thread"))):
                names = ("stored_requests", "finished_requests", "finished_store_req")
                kept += [name for name in names if vars(owner).get(name)]
        return f"requests in its {', '.join(kept)}" if kept and self.must_forget else None

    def _run_step(self, run: Callable[[], Any], batch: Any) -> Any:
        def between_transfers() -> Any:
            self._run_threads()
            outputs = run()
            self._run_threads()
            return outputs

        return super()._run_step(between_transfers, batch)

    def _run_threads(self, is_hurried: bool = False) -> None:
        for thread in self._threads:
            if thread.has_work:
                thread.run(is_hurried)

    def _wait_for_saves(
        self, wait: Callable[..., bool], _: SaveHolds, blocks: object, seconds: float
    ) -> bool:
        if seconds:
            self._run_threads(is_hurried=True)
        return wait(blocks, seconds)

    def _start_thread(self, start: Callable[[], None], thread: threading.Thread) -> None:
        if not hasattr(thread, "request_queue"):
            start()
            return
        self._threads.append(turns := state_of(thread, ThreadTurns))
        turns.start(start)
        self._stack.callback(turns.stop)

    def _open_socket(self, make: Callable[[int], Any], context: Any, socket_type: int) -> Any:
        socket = make(socket_type)
        self._stack.callback(self._close_socket, context, socket)
        return socket

    def _close_socket(self, context: Any, socket: Any) -> None:
        """The garbage collector would wait for ever on one that is left open."""
        self.store.thawed.set()
        if socket.closed:
            context.term()
            return
        if socket.type == zmq.REQ:
            socket.close(linger=0)
        # The lookup server's thread waits in its socket, and gets an error.
        with wrap(threading, "excepthook", lambda report, error: socket.close(linger=0)):
            context.term()


def _block_among(pieces: dict[int, bytes], cache: Any) -> Any:
    """The one block of a layer's `cache` that a put has read."""
    starts = range(cache.ctypes.data, cache.ctypes.data + len(cache) * cache.strides[0], cache.strides[0])
    [found] = [
        piece[start - address :]
        for address, piece in pieces.items()
        for start in starts
        if address <= start < address + len(piece)
    ]
    return np.frombuffer(found, cache.dtype, cache[0].size).reshape(cache[0].shape)


def _place(key: str) -> Iterator[int]:
    """Its PP stage and cache group."""
    for field in ("pp_rank", "group"):
        yield int(found[1]) if (found := re.search(rf"@{field}:(\d+)", key)) else 0


def _for_its_stage(
    create: Callable[..., object], _: type, config: Any, role: Any, kv_cache_config: Any
) -> object:
    """The ranks of a simulation share one config, and a store takes its PP stage from there."""
    if len(kv_cache_config.kv_cache_groups) == 1:  # The first stores refuse the hybrid manager.
        scheduling = engine.changed(config.scheduler_config, disable_hybrid_kv_cache_manager=True)
        config = engine.changed(config, scheduler_config=scheduling)
    if role.name == "WORKER":
        parallel = engine.changed(config.parallel_config, rank=get_pp_group().rank)
        config = engine.changed(config, parallel_config=parallel)
    return create(config, role, kv_cache_config)


@contextlib.contextmanager
def stand_in(name: str, module: Any) -> Iterator[None]:
    """`mock.patch.dict` would also forget each module that is imported in the meantime."""
    before, sys.modules[name] = sys.modules.get(name), module
    try:
        yield
    finally:
        del sys.modules[name]
        if before is not None:
            sys.modules[name] = before
