"""vllm-ascend's connectors between engine cores that have its schedulers and its model runner.

The connectors' threads and sockets are real. After each step, they finish what that step gave them.
"""

import dataclasses
import importlib
import sys
import time
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import ModelConfig
from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.verify.harness import schedulers
from kv_patches.verify.harness.dcp import servers as pulling
from kv_patches.verify.harness.dcp.copy_engine import CopyEngine
from kv_patches.verify.harness.handoff import layerwise
from kv_patches.verify.harness.handoff.ascend import CLASSES, FOLDER
from kv_patches.verify.harness.host import free_ports
from kv_patches.verify.harness.server.core import Server
from tests.ut.routers.deployments import Deployment

HOST = "127.0.0.1"


class _Memory(CopyEngine):
    batch_transfer_sync_read = CopyEngine.copy

    def batch_transfer_sync_write(self, session, sources, destinations, lengths):
        return self.copy(session, destinations, sources, lengths)


class _Ascend(Deployment):
    timeout_s = 600

    def prepare(self):
        file, class_name = CLASSES[self.connector]
        self.module = importlib.import_module(f"{FOLDER}.{file}")
        self._skipped_s, self._workers = 0, []
        clocks = {name: self._clock(getattr(time, name)) for name in ("time", "monotonic", "perf_counter")}
        clock = SimpleNamespace(**vars(time) | clocks | {"sleep": lambda seconds: time.sleep(0.0005)})
        for name, module in list(sys.modules.items()):
            if name.startswith((FOLDER, "kv_patches.connectors")) and vars(module).get("time") is time:
                self.enter_context(mock.patch.object(module, "time", clock))
        settings = SimpleNamespace(
            enable_kv_nz=False, enable_transpose_kv_cache_by_block=False, pd_head_ratio=1, num_head_replica=1
        )
        scripted = {
            "init_ascend_config": lambda config: settings,
            "get_ascend_config": lambda: settings,
            "get_ip": lambda: HOST,
            "global_te": mock.Mock(get_transfer_engine=lambda *_, **__: _Memory()),
            "TransferEngine": object,
            "inject_qos": mock.Mock(),
            "enable_custom_op": lambda: False,
            "get_world_group": lambda: SimpleNamespace(local_rank=0),
        }
        kind = getattr(self.module, class_name)
        register = kind.register_kv_caches

        def with_keys_and_values(connector, caches):
            """The scripted model has all its KV in one tensor, which stands for the keys."""
            keys = {name: cache.view(len(cache), -1, 1, 2) for name, cache in caches.items()}
            connector.scripted_caches = {name: (each, torch.zeros_like(each)) for name, each in keys.items()}
            with mock.patch.object(self.module.torch, "device"):
                register(connector, connector.scripted_caches)

        for patcher in (
            mock.patch.dict(vars(self.module), scripted),
            mock.patch.dict(factory.KVConnectorFactory._registry, {self.connector: lambda: kind}),
            mock.patch.object(factory, "supports_hma", return_value=True),
            mock.patch.object(ModelConfig, "get_num_layers", return_value=1),
            mock.patch.object(kind, "register_kv_caches", with_keys_and_values),
        ):
            self.enter_context(patcher)

    def _clock(self, real):
        return lambda: real() + self._skipped_s

    def start(self, role, setup):
        sizes = {side: {"tp_size": 1, "dp_size": 1} for side in ("prefill", "decode")}
        transfer = {"kv_connector": self.connector, "kv_role": role, "kv_port": free_ports(1)}
        transfer |= {"kv_connector_extra_config": sizes, "kv_load_failure_policy": self.policy}
        scheduler = "recompute" if role == "kv_consumer" else "default"
        setup = schedulers.variants()[f"vllm-ascend {scheduler}"](
            dataclasses.replace(setup, transfer=transfer)
        )
        server = Server(setup)
        self._workers.append(worker := server.executor.ranks[0].connector.connector_worker)
        self.callback(self.stop, worker)
        return server

    def step(self, seconds):
        self._skipped_s += seconds
        for server in (each for side in self.servers.values() for each in side):
            if server.has_work or server.scheduler.requests:
                server.step()
                self.settle(server.executor.ranks[0].connector.connector_worker)


class Pulling(_Ascend):
    connector = "MooncakeConnectorV1"

    def settle(self, worker):
        if worker.kv_recv_thread:
            pulling.AscendRank.wait(SimpleNamespace(worker=worker))

    def stop(self, worker):
        rank = object.__new__(pulling.AscendRank)
        rank.worker = worker
        rank.close()


class Layerwise(_Ascend):
    connector = "MooncakeLayerwiseConnector"

    def prepare(self):
        super().prepare()
        self.callbacks = {}
        """The proxy's, by the id that it expects."""

    def start(self, role, setup):
        server = super().start(role, setup)
        half, rank = server.scheduler.connector.connector_scheduler, server.executor.ranks[0]
        half.executor = SimpleNamespace(submit=layerwise._at_once)
        half._access_metaserver = self._call_proxy

        def save_layers(*ignored):
            for name, cache in rank.connector.scripted_caches.items():
                rank.connector.save_kv_layer(name, cache, mock.MagicMock())

        rank.model.register_forward_hook(save_layers)
        return server

    def _call_proxy(self, url, message):
        """The call stays open until the prefill leg has ended. One with an unknown id gets no prefill leg."""
        if callback := self.callbacks.get(message["request_id"]):
            callback(message, call := Future())
            return call
        return None

    def settle(self, worker):
        if worker.kv_send_layer_thread:
            layerwise._drain(worker.kv_send_layer_thread)

    def stop(self, worker):
        server = object.__new__(layerwise.LayerwiseServer)
        server.worker, server._session, server._wire = worker, "", SimpleNamespace(servers={"": server})
        server.close()
