import threading
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kv_patches.connectors.ascend_mooncake import layerwise_loads
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.handoff.ascend import AscendScheduling
from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.decoder import only_rank, poll

pytestmark = pytest.mark.patch("worker.ascend-leases")
TIMEOUT_S = 480


class Decode(AscendScheduling):
    def __init__(self):
        super().__init__("MooncakeLayerwiseConnector", "kv_consumer")
        from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_layerwise_connector as module

        config, settings = (
            engine.make_config(self.setup),
            SimpleNamespace(pd_head_ratio=1, num_head_replica=1),
        )
        scripted = {"global_te": mock.Mock(), "TransferEngine": object, "inject_qos": mock.Mock()}
        with only_rank(module, config, get_ascend_config=lambda: settings, **scripted):
            caches = engine.make_cache_config(self.setup)
            self.rank = module.MooncakeLayerwiseConnector(config, KVConnectorRole.WORKER, caches)
        self.signals = module.KVCacheRecvingLayerThread(0, 0, 1, 1, "decode", None, threading.Event())
        self.rank.connector_worker.kv_recv_layer_thread = self.signals
        self.aggregator, self.endings = KVOutputAggregator(1), {}

    def ask(self, name):
        params = {"do_remote_prefill": True, "metaserver": "scripted"}
        self.add_request(
            f"{name}-12345678", range(10), sampling={"extra_args": {"kv_transfer_params": params}}
        )

    def arrives(self, name):
        signal = getattr(self.signals, "update_done_task", None) or self.signals.update_task
        signal(name, 1, *["prefill"] * (signal.__code__.co_argcount - 3))

    def run(self):
        for _ in range(3):
            step = self.scheduler.schedule()
            self.rank.bind_connector_metadata(step.kv_connector_metadata)
            self.rank.start_load_kv(None)
            merged = self.aggregator.aggregate([stages.carrying(stages.output(), poll(self.rank))])
            outputs = self.end_step(step, merged.kv_connector_output)
            self.endings |= {each.request_id[:-9]: str(each.finish_reason) for each in outputs}
        return self.endings


def test_a_load_that_does_not_come_fails_on_time_and_its_blocks_wait_for_the_late_write(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(layerwise_loads, "time", clock)
    decode, now = Decode(), 0
    decode.ask("late")
    decode.ask("prompt")
    decode.run()
    decode.arrives("prompt")
    now = TIMEOUT_S - 1
    decode.ask("next")
    assert decode.run() == {"prompt": "length"}
    now = TIMEOUT_S + 1
    assert decode.run() == {"prompt": "length", "late": "error"}
    decode.arrives("next")
    assert decode.run()["next"] == "length"
    assert not decode.is_idle
    decode.arrives("late")
    decode.run()
    assert decode.is_idle
