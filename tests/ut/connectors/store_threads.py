"""A server with vLLM's scheduler and both halves of its MooncakeStoreConnector.

The store's client and the forward pass are scripted. A token's KV is a number that depends on every
token up to it, so the store's contents can be checked against the keys alone.
"""

import contextlib
import ctypes
import json
import os
import pickle
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store import worker as store_worker
from vllm.v1.worker.gpu import kv_connector as runner_connector

from kv_patches.engine.children import leaf_connectors
from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.stores.simulation import stand_in

STORE = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
RPC_FAILED = -900


def kv_of(tokens: Sequence[int], position: int, group: int) -> int:
    return hash((group, *tokens[: position + 1]))


class StoreClient:
    """Stands for Mooncake's client. `before_lookup` and `before_put` run on the sending thread."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self.before_lookup: Callable[[], object] = lambda: None
        self.before_put: Callable[[], object] = lambda: None
        self.has_master = True

    def setup(self, *settings: object) -> int:
        return 0

    def register_buffer(self, address: int, size: int) -> int:
        return 0

    def close(self) -> None: ...

    def batch_is_exist(self, keys: list[str]) -> list[int]:
        if threading.current_thread().name == "KVCacheStoreSendingThread":
            self.before_lookup()
        return [int(key in self.values) if self.has_master else RPC_FAILED for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: list[str], buffers: list[list[int]], sizes: list[list[int]], config: object = None
    ) -> list[int]:
        self.before_put()
        if not self.has_master:
            return [RPC_FAILED] * len(keys)
        for key, [address], [size] in zip(keys, buffers, sizes, strict=True):
            self.values.setdefault(key, ctypes.string_at(address, size))
        return [0] * len(keys)

    def batch_get_into_multi_buffers(
        self, keys: list[str], buffers: list[list[int]], sizes: list[list[int]]
    ) -> list[int]:
        for key, [address], [size] in zip(keys, buffers, sizes, strict=True):
            ctypes.memmove(address, self.values[key], size)
        return [size for [size] in sizes]


class StoreServer(Driver):
    def __init__(self, setup: engine.Setup, client: StoreClient) -> None:
        super().__init__(setup)
        self.client = client
        self.requests: list[Any] = []
        self.cache = torch.zeros(setup.pool + 1, setup.block_size, dtype=torch.int64)
        self.before_step: Callable[[Any], object] = lambda step: None
        """Runs on the worker, with the step as the worker has it."""
        config = engine.make_config(setup)
        self.connector = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, engine.make_cache_config(setup)
        )
        with mock.patch.object(runner_connector, "get_kv_transfer_group", return_value=self.connector):
            self.runner_connector = runner_connector.ActiveKVConnector(config, {"layer": self.cache})
        self._in_flight: deque[Callable[[], object]] = deque()

    def add(self, prompt: Sequence[int], max_tokens: int = 1) -> Any:
        self.requests.append(self.add_request(f"r{len(self.requests)}", prompt, max_tokens))
        return self.requests[-1]

    def step(self) -> None:
        step = self.scheduler.schedule()
        sent = pickle.loads(pickle.dumps(step))
        self.before_step(sent)
        self.runner_connector.pre_forward(sent)
        sampled = [self._forward(name, count) for name, count in step.num_scheduled_tokens.items()]
        # Up to 0.21 it takes the whole step.
        takes_step = "scheduler_output" in self.runner_connector.post_forward.__code__.co_varnames
        report = self.runner_connector.post_forward(sent if takes_step else sent.finished_req_ids)
        self._in_flight.append(lambda: self.end_step(step, report, sampled_token_ids=sampled))
        if len(self._in_flight) > self.setup.async_scheduling:
            self._in_flight.popleft()()

    def _forward(self, request_id: str, count: int) -> list[int]:
        """Every request's answer is a row of ones, so a step needs no output of those before it."""
        request = self.scheduler.requests[request_id]
        end, size = request.num_computed_tokens, self.setup.block_size
        tokens = [*request.prompt_token_ids, *[1] * end]
        for group, table in enumerate(self.scheduler.kv_cache_manager.get_block_ids(request_id)):
            for position in range(end - count, end):
                self.cache[table[position // size], position % size] = kv_of(tokens, position, group)
        return [1] if end >= request.num_tokens else []

    def overtake(self, stall: "Stall", until: Callable[[], bool]) -> None:
        """Steps ahead of a stalled save, which goes on once a step waits for it or `until` holds."""
        # A scheduler that holds the save's blocks may get no further.
        for _ in range(50):
            if until():
                break
            waited_for = stall.end_soon()
            self.step()
            waited_for.cancel()
        stall.end()
        # Before a later step can put the right KV back.
        [store] = leaf_connectors(self.connector)
        vars(store)["connector_worker"].kv_send_thread.request_queue.join()

    def drain(self, seconds: float = 10) -> bool:
        """Steps until every request has ended and every block is free. False if that does not come."""
        deadline = time.monotonic() + seconds
        while not self.is_idle:
            if time.monotonic() > deadline:
                return False
            self.step()
            time.sleep(0.0002)
        return True

    def wrong_keys(self) -> list[str]:
        """Those under which the store has anything but their own KV."""
        size = self.setup.block_size
        owners = {
            block_hash.hex(): (request.all_token_ids, index * size)
            for request in self.requests
            for index, block_hash in enumerate(request.block_hashes)
        }
        wrong = []
        for key, value in list(self.client.values.items()):
            tokens, start = owners[key.rpartition("@")[2]]
            group = int(found[1]) if (found := re.search(r"@group:(\d+)", key)) else 0
            expected = [kv_of(tokens, position, group) for position in range(start, start + size)]
            if memoryview(value).cast("q").tolist() != expected:
                wrong.append(key)
        return wrong


class Stall:
    """Stops the sending thread where it is called, until `end`."""

    def __init__(self) -> None:
        self.reached, self._over = threading.Event(), threading.Event()
        self.end = self._over.set

    def __call__(self) -> None:
        self.reached.set()
        self._over.wait(20)

    def end_soon(self) -> threading.Timer:
        """For a step that may wait for the thread. One that does not wait has run by then."""
        timer = threading.Timer(0.3, self.end)
        timer.start()
        return timer


def _with_hybrid_manager_if_needed(make_config: Callable[[engine.Setup], Any], setup: engine.Setup) -> Any:
    """0.21's connector refuses it."""
    config = make_config(setup)
    config.scheduler_config.disable_hybrid_kv_cache_manager = len(setup.windows) == 1
    return config


@contextlib.contextmanager
def store_server(setup: engine.Setup) -> Iterator[StoreServer]:
    client, alone = StoreClient(), SimpleNamespace(world_size=1, rank_in_group=0)
    mooncake = SimpleNamespace(MooncakeDistributedStore=lambda: client, ReplicateConfig=SimpleNamespace)
    ranks = {
        "get_tensor_model_parallel_rank": lambda: 0,
        "get_tensor_model_parallel_world_size": lambda: 1,
        "get_pcp_group": lambda: alone,
        "get_dcp_group": lambda: alone,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOONCAKE_CONFIG_PATH=f"{folder}/store.json", VLLM_RPC_BASE_PATH=folder),
        mock.patch.dict(vars(store_worker), ranks),
        mock.patch.object(torch.cuda, "Event"),
        stand_in("mooncake.store", mooncake),
        wrap(engine, "make_config", _with_hybrid_manager_if_needed),
    ):
        Path(folder, "store.json").write_text(json.dumps({"protocol": "tcp"}))
        server = StoreServer(replace(setup, transfer=setup.transfer or STORE), client)
        try:
            yield server
        finally:
            # The garbage collector would wait for ever on a socket that is left open.
            for store in leaf_connectors(server.scheduler.connector):
                vars(store)["connector_scheduler"].client.close()
