"""Two servers with vLLM's Mooncake connector. Its transport and its bootstrap server are scripted."""

import asyncio
import itertools
import time
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.verify.harness.dcp import vllm_pair
from kv_patches.verify.harness.engine import Setup, changed
from kv_patches.verify.harness.handoff.completions import Body, CompletionCall
from kv_patches.verify.harness.handoff.pairs import SETUP, RoutedPair, unchecked
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.network import Host, Network
from kv_patches.verify.harness.server import executor
from kv_patches.verify.harness.server.core import Server

module: Any = vars(vllm_pair)["engine"]


class RoutedMooncake(RoutedPair):
    def __init__(self, setup: Setup = SETUP, stock: str = "", beside: Any = None, **transfer: Any) -> None:
        """`stock` is the role of a server without the check. `beside` are siblings under `MultiConnector`."""
        super().__init__()
        self._transfer_ids = map("xfer-{}".format, itertools.count())
        self._workers: list[Any] = []
        scripted = {
            "TransferEngine": vllm_pair._Transport,
            "should_launch_bootstrap_server": lambda config: False,
        }
        for patcher in (
            mock.patch.dict(
                vars(module), scripted, get_kv_cache_layout=lambda: "HND", current_platform=mock.Mock()
            ),
            mock.patch("torch.accelerator.current_device_index", lambda: 0),
            mock.patch.object(
                module.MooncakeConnectorWorker, "register_worker_with_bootstrap", mock.AsyncMock()
            ),
            mock.patch.object(factory, "supports_hma", lambda connector: True),
            mock.patch.object(
                executor, "make_ranks", lambda *args: ranks.make_ranks(Network(False), Host(1), *args)
            ),
        ):
            self.enter_context(patcher)
        for role in ("kv_producer", "kv_consumer"):
            config: dict[str, Any] = {"kv_connector": "MooncakeConnector", "kv_role": role}
            if beside is not None:
                children = {"connectors": [config, *beside]}
                config = {**config, "kv_connector": "MultiConnector", "kv_connector_extra_config": children}
            with unchecked(stock == role):
                server = self._start(changed(setup, transfer=config | transfer))
            setattr(self, "prefill" if role == "kv_producer" else "decode", server)
        sender, receiver = self._workers
        receiver._remote_agents["prefill"] = {0: {0: f"tcp://127.0.0.1:{sender.side_channel_port}"}}
        receiver._tp_size["prefill"] = 1

    def _start(self, setup: Setup) -> Server:
        server = Server(setup)
        connector = server.executor.ranks[0].connector
        worker = vars(connector).get("_connectors", [connector])[0].connector_worker
        self._workers.append(worker)
        self.callback(_stop, worker)
        return server

    def step(self) -> None:
        """The workers talk on threads of their own."""
        for server in (self.prefill, self.decode):
            if server.has_work:
                server.step()
        time.sleep(0.002)

    def legs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `kv_transfer_params` for the prefill and the decode server."""
        named = {"transfer_id": next(self._transfer_ids)}
        source = {"remote_engine_id": "prefill", "remote_bootstrap_addr": "http://127.0.0.1:1"}
        return (
            {"do_remote_decode": True, "do_remote_prefill": False, **named},
            {"do_remote_decode": False, "do_remote_prefill": True, **named, **source},
        )

    def route(self, to_prefill: Body, to_decode: Body | None = None) -> CompletionCall:
        sending, pulling = self.legs()
        self.post(self.prefill, {**to_prefill, "max_tokens": 1}, sending)
        return self.finish(self.post(self.decode, to_decode or to_prefill, pulling))


def _stop(worker: Any) -> None:
    loop = worker.sender_loop if worker.is_kv_producer else worker.receiver_loop
    asyncio.run_coroutine_threadsafe(vllm_pair._cancel_other_tasks(), loop).result(10)
    worker.shutdown()
    worker.shutdown = lambda: None  # Its finalizer would do it again.
