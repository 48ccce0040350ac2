"""vLLM's Mooncake connector on a decode rank, and a scripted prefill server on loopback."""

import dataclasses
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from unittest import mock

import msgspec
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.reports.decoder import Decoder, only_rank

ENGINE_ID = "prefill"
FLAT_BLOCKS = module.PullReqMeta.__annotations__["local_block_ids"] == list[int]
"""0.18 knows one cache group and one prefill worker for each rank."""


class PrefillWorker:
    """It answers when it is told to, and moves no data."""

    def __init__(self) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.RCVTIMEO, 20_000)
        self.address = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"

    def await_pull(self) -> None:
        self._asker, _ = self._socket.recv_multipart()

    def answer(self, status: str = "FINISH", **fields: Any) -> None:
        response = module.MooncakeXferResponse(module.MooncakeXferResponseStatus[status], **fields)
        self.send(msgspec.msgpack.encode(response))

    def send(self, message: bytes) -> None:
        self._socket.send_multipart((self._asker, message))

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


def make_connector(decoder: Decoder) -> Any:
    setup = dataclasses.replace(
        decoder.setup, transfer={"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"}
    )
    transfer_engine = mock.Mock(**{"initialize.return_value": 0, "get_rpc_port.return_value": 1})
    config = engine.make_config(setup)
    with only_rank(module, config, TransferEngine=lambda: transfer_engine):
        return module.MooncakeConnector(config, KVConnectorRole.WORKER, engine.make_cache_config(setup))


def pull(connector: Any, prefill: Prefill, loads: dict[str, list[list[int]]], **parameters: Any) -> None:
    """Starts the loads in one step. `parameters` override the client's `kv_transfer_params`."""
    metadata = module.MooncakeConnectorMetadata()
    for request_id, groups in loads.items():
        usual = {
            "transfer_id": request_id,
            "remote_engine_id": ENGINE_ID,
            "remote_bootstrap_addr": prefill.url,
        }
        blocks = groups[0] if FLAT_BLOCKS and groups else groups
        metadata.add_new_req(request_id, blocks, {**usual, **parameters})
    connector.bind_connector_metadata(metadata)
    connector.start_load_kv(None)
