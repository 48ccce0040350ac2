"""The seeded schedules of the other suites, with `enforce` on every server: no load raises an alarm."""

from collections import Counter

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from kv_patches.transfer.checksum import outcomes
from kv_patches.verify.harness.nixl.fleet import Fleet
from tests.ut.connectors import mooncake_schedules
from tests.ut.nixl import schedules as nixl_schedules
from tests.ut.routers import schedules as router_schedules

pytestmark = pytest.mark.patch("worker.kv-checksum")


def with_nixl(seed):
    with Fleet(real_library=False) as fleet:
        return nixl_schedules.Schedule(fleet, seed).run()["fault"]


def with_mooncake(seed):
    return mooncake_schedules.outcome(seed)["fault"]


def behind_routers(seed):
    runs = (router_schedules.run(router_schedules.schedule(each, seed)) for each in router_schedules.ROUTES)
    return [run["death"] for run in runs if "death" in run]


@pytest.mark.parametrize("play", [with_nixl, with_mooncake, behind_routers])
def test_no_load_raises_an_alarm_and_nearly_all_are_checked(play, verdicts, monkeypatch, pytestconfig):
    monkeypatch.setattr(outcomes, "mode_of", lambda extra: outcomes.Mode.ENFORCE)
    seeds = range(20 if pytestconfig.getoption("--all-selections") else 2)
    assert not any(map(play, seeds))
    found = Counter((each.reason or each.result).value for each in verdicts)
    print(dict(found))
    assert found["corrupt"] == 0
    assert found["sound"] > 0.8 * found.total()
