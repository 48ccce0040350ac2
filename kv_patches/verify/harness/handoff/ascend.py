"""A real scheduler with the scheduler half of one of vllm-ascend's Mooncake connectors. No worker runs."""

import contextlib
import dataclasses
import importlib
import importlib.util
import json
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory

from kv_patches.engine.children import leaf_connectors
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.handoff.pairs import deaths_as_faults

if "mooncake.engine" not in sys.modules and importlib.util.find_spec("mooncake") is None:
    sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=None)  # type: ignore[assignment]

FOLDER = "vllm_ascend.distributed.kv_transfer.kv_p2p"
CLASSES = {
    "MooncakeConnectorV1": ("mooncake_connector", "MooncakeConnector"),
    "MooncakeHybridConnector": ("mooncake_hybrid_connector", "MooncakeConnector"),
    "MooncakeLayerwiseConnector": ("mooncake_layerwise_connector", "MooncakeLayerwiseConnector"),
    "MooncakePullConnector": ("mooncake.connector", "MooncakePullConnector"),
    "MooncakePushConnector": ("mooncake.connector", "MooncakePushConnector"),
    "MooncakeD2RHConnectorV1": ("mooncake_d2rh_connector", "MooncakeD2RHConnector"),
}
_SETUP = engine.Setup(async_scheduling=False)


def _without_threads_or_settings(module: ModuleType) -> contextlib.ExitStack:
    settings = SimpleNamespace(kvpp_config=SimpleNamespace(size=1))
    scripted = {
        "init_ascend_config": mock.Mock(),
        "get_ascend_config": lambda: settings,
        "MooncakeHeartbeatThread": mock.Mock(),
        "MooncakeMetaserverClient": lambda: mock.Mock(get_failed_requests=dict),
        "HostListeningThread": lambda *_: mock.MagicMock(ready_request=set()),
        "refresh_block_size": mock.Mock(),
        "MooncakeSchedulerRecvingThread": lambda ready: mock.Mock(start=ready.set),
    }
    stack = contextlib.ExitStack()
    for name, each in list(sys.modules.items()):
        if name.startswith(module.__name__.removesuffix(".connector")):
            stack.enter_context(mock.patch.dict(vars(each), scripted))
    return stack


class AscendScheduling(Driver):
    def __init__(self, name: str, role: str, setup: engine.Setup = _SETUP, under_multi: bool = False) -> None:
        file, class_name = CLASSES[name]
        module = importlib.import_module(f"{FOLDER}.{file}")
        sizes = {side: {"tp_size": 1, "dp_size": 1} for side in ("prefill", "decode")}
        transfer = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": sizes}
        transfer |= setup.transfer or {}
        if under_multi:
            children = {**sizes, "connectors": [transfer]}
            transfer = {
                "kv_connector": "MultiConnector",
                "kv_role": role,
                "kv_connector_extra_config": children,
            }
        with (
            _without_threads_or_settings(module),
            mock.patch.dict(
                factory.KVConnectorFactory._registry, {name: lambda: getattr(module, class_name)}
            ),
            mock.patch.object(factory, "supports_hma", return_value=True),
        ):
            super().__init__(dataclasses.replace(setup, transfer=transfer))
        [connector] = leaf_connectors(self.scheduler.connector)
        self.half = vars(connector)["connector_scheduler"]
        self.half._access_metaserver = mock.Mock()
        self.half._sending_thread = mock.Mock(get_and_clear_finished_requests=set)
        self._count = 0

    def send(self, prompt: list[int], params: Any, **sampling: Any) -> tuple[int, Any, Any]:
        """After one step: the tokens that it computed, what the workers were to load, and the hand-off."""
        self._count += 1
        name = f"request-{self._count}-12345678"
        with deaths_as_faults():
            self.add_request(
                name, prompt, sampling={"extra_args": {"kv_transfer_params": params}, **sampling}
            )
            step = self.scheduler.schedule()
            outputs = [each for each in self.end_step(step) if each.request_id == name]
        hand_off = json.loads(json.dumps(outputs[0].kv_transfer_params)) if outputs else None
        [metadata] = getattr(step.kv_connector_metadata, "metadata", [step.kv_connector_metadata])
        return step.num_scheduled_tokens.get(name, 0), metadata.requests.get(name), hand_off

    def hand_off(self, prompt: list[int]) -> Any:
        return self.send(prompt, {"do_remote_decode": True})[2]
