"""The rule that keeps room for loads. vLLM has its own from 0.23, so the test turns this one on."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.scheduler import releases
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import prepare
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.load-deadlock")


@pytest.mark.skipif(not before("0.27"), reason="no later release runs the rule")
@pytest.mark.parametrize(("pool", "at_once"), [(15, 1), (16, 2)])
def test_a_load_starts_only_if_all_loads_can_finish_and_running_requests_go_on(pool, at_once, monkeypatch):
    monkeypatch.setattr(releases, "reserves_for_loads", lambda scheduler: False)
    loads = (job(name, 31, 1, Transfers(Load(16, ticks=(3,)))) for name in "ab")
    simulation = prepare(Setup(pool=pool, long_prefill_threshold=4, async_scheduling=False), *loads)
    simulation.step()
    statuses = [request.status.name for request in simulation.scheduler.requests.values()]
    assert statuses.count("WAITING_FOR_REMOTE_KVS") == at_once
    simulation.run()
    assert not simulation.preemptions
