"""The scheduler halves of vllm-ascend's Mooncake connectors, on prefill servers that run out of blocks."""

import importlib
from dataclasses import replace
from random import Random
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kv_patches.engine.traits import KEEP_NO_CONFIG
from kv_patches.runtime import wrap
from kv_patches.scheduler.ascend import producer_preemption
from kv_patches.scheduler.rules import ENABLED
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup, make_scheduler
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import prepare, simulate
from tests.ut.simulation import stock_limits

producer_patch = pytest.mark.patch(producer_preemption.NAME)


class Sender:
    """A connector's worker half. A hand-off is read some steps after the ranks hear of it."""

    xfer_handshake_metadata = None

    def __init__(self, *args):
        self.peer = self.rank = None

    def start_load_kv(self, metadata):
        for each in self.peer.open:
            if each.started is None and each.request.request_id in metadata.requests_to_send:
                each.started = self.peer.tick

    def get_finished(self):
        self.peer.poll(self.rank, 0, reports := peer._Reports())
        return reports.saved, set()

    def get_block_ids_with_load_errors(self):
        return set()

    def register_kv_caches(self, kv_caches):
        pass


def serve_with(module, setup, jobs):
    transfer = {
        "kv_connector": "MooncakeConnector",
        "kv_connector_module_path": module,
        "kv_role": "kv_producer",
    }
    KVConnectorFactory._registry.pop("MooncakeConnector", None)  # vLLM's own has that name.
    with mock.patch.object(importlib.import_module(module), "MooncakeConnectorWorker", Sender):
        simulation = prepare(replace(setup, transfer=transfer), *jobs)
    for index, rank in enumerate(simulation.server.executor.ranks):
        vars(rank.connector.connector_worker).update(peer=simulation.peer, rank=index)

    def add(inner, request):
        request.kv_transfer_params = {"do_remote_decode": True}
        if setup.recurrent:  # The connector keeps the last token for the decode server.
            request.prompt_token_ids.append(0)
            request._all_token_ids.append(0)
            request.num_prompt_tokens += 1
        return inner(request)

    def hand_off(inner, request):
        saves, params = inner(request)
        if params:
            tables = params["remote_block_ids"]
            tables = tables if tables and isinstance(tables[0], list) else [tables]
            assert saves and all(tables), f"request {request.request_id} handed off no blocks"
            simulation.peer.order(request, peer.Save(ticks=(3,), hands_off=True), tables=tables)
        return saves, params

    wrap(simulation.scheduler, "add_request", add)
    wrap(simulation.scheduler, "_connector_finished", hand_off)
    return simulation.run()


def starved(seed, variant):
    random = Random(seed)
    recurrent = random.random() < 0.3 and not stock_limits.before("0.23")
    setup = Setup(
        pool=random.randint(5, 7) + 2 * recurrent,
        async_scheduling=random.random() < 0.8,
        pp=random.choice([1, 1, 2]),
        policy=random.choice(["fcfs", "priority"]),
        prefix_caching=random.random() < 0.5 and not recurrent,
        long_prefill_threshold=random.choice([3, 4, 8]),
        token_budget=random.choice([8, 16, 64]),
        recurrent=recurrent,
    )
    jobs = [
        job(
            f"r{index}",
            random.randint(3, 17),
            1,
            arrives=random.randint(0, 3),
            aborts=random.choice([None] * 6 + [5]),
            priority=random.randint(0, 2),
        )
        for index in range(5)
    ]
    return stock_limits.within(variant(setup)), jobs


@pytest.mark.patch("scheduler.ascend-copies", "scheduler.kv-delivery")
@pytest.mark.parametrize("scheduler", ["default", "profiling-chunk"][: 2 - stock_limits.before("0.23")])
@pytest.mark.parametrize(
    "module", [each.partition(":")[0] for each in KEEP_NO_CONFIG][: 2 - stock_limits.before("0.23")]
)
def test_a_proved_connector_hands_off_whole_prompts_under_preemption(module, scheduler):
    variant = variants()[f"vllm-ascend {scheduler}"]
    assert sum(serve_with(module, *starved(seed, variant)).preemptions > 0 for seed in range(20)) >= 5


class Unproved(peer.PeerConnector):
    pass


def preempts(*children):
    leaves = [{**peer.transfer("kv_producer"), **child} for child in children]
    several = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": leaves}}
    transfer = leaves[0] if len(leaves) == 1 else {**several, "kv_role": "kv_producer"}
    return not make_scheduler(variants()["vllm-ascend default"](Setup(transfer=transfer)))._disable_preemption


@producer_patch
def test_preemption_stays_off_beside_any_connector_that_is_not_proved(log):
    unproved = {"kv_connector": "Unproved", "kv_connector_module_path": __name__}
    assert preempts({}) and preempts({}, {}) and not log.messages
    assert not preempts(unproved) and not preempts({}, unproved)
    assert "not proved safe with Unproved" in log.text


@producer_patch
def test_preemption_stays_off_without_the_rule_of_kv_delivery():
    assert preempts({})
    ENABLED.discard("scheduler.kv-delivery")
    assert not preempts({})


@producer_patch
@pytest.mark.parametrize("scheduler", ["default", "profiling-chunk"])
def test_loads_and_a_chunked_prefill_do_not_wait_for_each_other(scheduler):
    setup = Setup(pool=5, long_prefill_threshold=4, transfer=peer.transfer("kv_producer"))
    from_a_store = replace(peer.HAND_OFF, load=peer.Load(8, again=True))
    jobs = job("a", 16, 1, peer.HAND_OFF), job("b", 12, 1, from_a_store)
    simulate(variants()[f"vllm-ascend {scheduler}"](setup), *jobs)
