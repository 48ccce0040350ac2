"""vllm-ascend's `AscendStoreConnector`, with its Mooncake backend."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

from kv_patches.connectors.ascend_store import releases
from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine, schedulers
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.server.device import do_nothing
from kv_patches.verify.harness.simulation import Scenario
from kv_patches.verify.harness.stores.simulation import StoreSimulation


def _as_tuples(register: Callable[..., None], worker: object, kv_caches: dict[str, Any]) -> None:
    """On an NPU, each layer has a tuple of tensors."""
    register({name: (cache,) for name, cache in kv_caches.items()})


class AscendStoreSimulation(StoreSimulation):
    protocol = "ascend"

    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        setup = schedulers.variants()["vllm-ascend default"](scenario.setup)
        super().__init__(replace(scenario, setup=setup), options)
        server = vars(self.workers[0][0]).get("lookup_server")
        if server and "_closed" in vars(server):  # The newest one ends its own thread and socket.
            self._stack.callback(server.close)
            self._stack.callback(self.store.thawed.set)

    def _wait_for_last_step(self, wait: Callable[[], None], worker: object) -> None:
        self._run_threads(is_hurried=True)
        wait()

    def _wait_for_some(
        self, wait: Callable[..., None], worker: Any, released_req_ids: set[str] | None
    ) -> None:
        if worker.kv_send_thread and worker.kv_send_thread.stored_requests.keys() & (released_req_ids or ()):
            self._run_threads(is_hurried=True)
        wait(released_req_ids)

    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        # On a busy host, a lookup that is late would change the schedule.
        extra = {"lookup_timeout_s": 60, **dict(self.options.extra)}
        return {
            "kv_connector": releases.NAME,
            "kv_connector_module_path": releases.CONNECTOR_MODULE,
            "kv_connector_extra_config": extra,
        }

    def script(self, stack: contextlib.ExitStack) -> None:
        backend = importlib.import_module(f"{releases.STORE}.backend.mooncake_backend")
        worker = importlib.import_module(releases.WORKER_MODULE).KVPoolWorker
        stack.enter_context(mock.patch.object(backend, "global_te"))
        stack.enter_context(mock.patch.object(backend.MooncakeBackend, "set_device", do_nothing))
        stack.enter_context(wrap(worker, "register_kv_caches", _as_tuples))
        if hasattr(worker, "wait_for_previous_save"):
            stack.enter_context(wrap(worker, "wait_for_previous_save", self._wait_for_last_step))
        if hasattr(worker, "handle_released_saves"):
            stack.enter_context(wrap(worker, "handle_released_saves", self._wait_for_some))
        # It asks for tensors that start on the NPU's pages.
        stack.enter_context(mock.patch.object(worker, "_align_kv_ptrs", do_nothing, create=True))
