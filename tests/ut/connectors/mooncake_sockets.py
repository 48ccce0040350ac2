"""A decode server with both halves of vLLM's Mooncake connector, on real sockets to a scripted peer.

The servers of `verify/harness/mooncake` have scripted sockets, which cannot show what ZeroMQ itself does.
"""

import asyncio
import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from unittest import mock

import msgspec
import zmq
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.engine.added_fields import WITHDRAWN
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.mooncake.ranks import FLAT_BLOCKS
from kv_patches.verify.harness.mooncake.transport import engine_class
from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.decoder import BLOCK_SIZE, ONE_GROUP, Decoder, Ending, only_rank, poll

ENGINE_ID = "prefill"
CONSUMER = {"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"}


class PrefillWorker:
    """It answers when it is told to, and moves no data."""

    def __init__(self) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._messages: list[list[bytes]] = []
        self.address = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"

    def has_message(self) -> bool:
        """It drops a withdrawal, as a stock worker does."""
        while self._socket.poll(0):
            if WITHDRAWN.encode() not in (frames := self._socket.recv_multipart())[1]:
                self._messages.append(frames)
        return bool(self._messages)

    def take_message(self) -> bytes:
        """Answers go to its sender."""
        while not self.has_message():
            if not self._socket.poll(20_000):
                raise TimeoutError("no pull has come")
        self.asker, message = self._messages.pop(0)
        return message

    def await_pull(self) -> set[int]:
        """Returns the blocks that it is to write."""
        pulls = msgspec.msgpack.decode(self.take_message())["req_blocks"].values()
        return {
            block for _, groups in pulls for group in ([groups] if FLAT_BLOCKS else groups) for block in group
        }

    def answer(self, status: str = "FINISH", **fields: Any) -> None:
        response = module.MooncakeXferResponse(module.MooncakeXferResponseStatus[status], **fields)
        self.send(msgspec.msgpack.encode(response))

    def send(self, message: bytes) -> None:
        self._socket.send_multipart((self.asker, message))

    def die(self) -> None:
        self._context.destroy(linger=0)


class Prefill:
    def __init__(self, tp: int = 1) -> None:
        self.workers = [PrefillWorker() for _ in range(tp)]
        workers = self.workers

        class Bootstrap(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                addresses = {rank: {0: worker.address} for rank, worker in enumerate(workers)}
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({0: {"engine_id": ENGINE_ID, "worker_addr": addresses}}).encode())

            def log_message(self, format: str, *args: Any) -> None:
                """Quiet."""

        # The connector would send its query to a proxy that the environment names.
        os.environ["no_proxy"] = "127.0.0.1"
        self._server = HTTPServer(("127.0.0.1", 0), Bootstrap)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def die(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for worker in self.workers:
            worker.die()


class _IdleEngine:
    """Mooncake's `TransferEngine`, where no data moves."""

    _ports = itertools.count(1)

    def __init__(self) -> None:
        self.get_rpc_port = next(self._ports).__int__

    def initialize(self, *args: object) -> int:
        return 0

    batch_transfer_sync_write = initialize


def make_rank(setup: engine.Setup) -> Any:
    """The worker's half of the setup's connector."""
    config = engine.make_config(setup)
    config.scheduler_config.disable_hybrid_kv_cache_manager = len(setup.windows) == 1
    with only_rank(
        module, config, should_launch_bootstrap_server=lambda _: False, **engine_class(_IdleEngine)
    ):
        rank = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, engine.make_cache_config(setup)
        )
    # A worker shuts down when it is collected. From 0.36 that would cancel the tasks of a later test's fleet.
    for child in vars(rank).get("_connectors", [rank]):
        if worker := vars(child).get("connector_worker"):
            worker.shutdown = lambda shut_down=worker.shutdown: module.asyncio is asyncio and shut_down()
    return rank


def shortest_timeout() -> contextlib.AbstractContextManager[object]:
    """The connector waits 60 s longer than it is set to. Here that makes 1 s."""
    return mock.patch.dict(vars(envs), VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT=-59)


class DecodeServer(Decoder):
    """Each rank asks every worker of the prefill server."""

    def __init__(
        self,
        windows: tuple[int | None, ...] = ONE_GROUP,
        policy: str = "fail",
        connector: dict[str, Any] = CONSUMER,
        ranks: int = 1,
    ) -> None:
        super().__init__(windows, policy, connector)
        self.ranks = [make_rank(self.setup) for _ in range(ranks)]
        self._aggregator = KVOutputAggregator(ranks)

    def add(self, request_id: str, prefill: Prefill, max_tokens: int = 1, **parameters: Any) -> None:
        """`parameters` override the router's `kv_transfer_params`. Prompts share their first block."""
        usual = {
            "transfer_id": request_id,
            "remote_engine_id": ENGINE_ID,
            "remote_bootstrap_addr": prefill.url,
        }
        sampling = {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True, **usual, **parameters}}}
        prompt = [7] * BLOCK_SIZE + [10 + len(self.endings)] * (BLOCK_SIZE + 1)
        self.add_request(request_id, prompt, max_tokens, sampling=sampling)
        self.endings[request_id] = Ending.WAITS

    def step(self) -> None:
        step, outputs = self.scheduler.schedule(), []
        for rank in self.ranks:
            rank.bind_connector_metadata(stages.between_processes(step.kv_connector_metadata))
            rank.start_load_kv(None)
            outputs.append(stages.carrying(stages.output(), poll(rank)))
        self.end_step(step, self._aggregator.aggregate(outputs).kv_connector_output)

    def run(self, until: Callable[[], object], limit_s: float = 10) -> bool:
        """Steps while the engine would. False if the time was up first."""
        deadline = time.monotonic() + limit_s
        while not until():
            if time.monotonic() > deadline:
                return False
            if self.scheduler.has_requests():
                self.step()
            time.sleep(0.002)
        return True

    def references(self, blocks: set[int]) -> set[int]:
        """How many users these blocks have."""
        return {self.scheduler.kv_cache_manager.block_pool.blocks[block].ref_cnt for block in blocks}
