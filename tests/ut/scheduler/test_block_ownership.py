from unittest import mock

import pytest

pytest.importorskip("vllm.v1.core.sched.async_scheduler")
pytest.importorskip("vllm.utils.hashing")

from vllm.v1.outputs import KVConnectorOutput

from kv_patches.scheduler.block_ownership import LATE_REPORTS
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Save, Transfers
from kv_patches.verify.harness.simulation import simulate

pytestmark = pytest.mark.patch("worker.block-ownership")

LOADED, SAVED = {"finished_recving": {"a"}}, {"finished_sending": {"a"}}


@pytest.fixture
def driver():
    return Driver(Setup(tp=2, block_size=16, pool=4, async_scheduling=False, transfer=peer.transfer()))


def abort_during_its_load(driver):
    driver.add_request("a", range(40), 4, Transfers(Load(32), (Save(),)))
    driver.run_steps()
    driver.abort("a")
    driver.run_steps()
    return driver.scheduler


@pytest.mark.parametrize(
    "reports",
    [
        [LOADED, SAVED],
        [SAVED, LOADED],
        [LOADED | SAVED],
        [LOADED, LOADED, SAVED],
        [SAVED, SAVED, LOADED | SAVED],
    ],
)
def test_blocks_are_freed_by_the_last_transfer_and_only_once(driver, reports):
    scheduler = abort_during_its_load(driver)
    for each in reports:
        assert free_blocks(scheduler) == 2
        assert scheduler.has_requests(), "the engine must keep stepping, or no report comes"
        driver.run_steps(**each)
    assert (free_blocks(scheduler), scheduler.requests, scheduler.has_requests()) == (4, {}, False)
    driver.run_steps(**LOADED, **SAVED)
    assert free_blocks(scheduler) == 4


def test_reports_about_a_running_request_are_counted_and_change_nothing(driver):
    driver.add_request("a", range(40), 8)
    driver.run_steps()
    scheduler, before = driver.scheduler, LATE_REPORTS.count
    driver.run_steps(**LOADED, **SAVED)
    assert (free_blocks(scheduler), len(scheduler.running)) == (1, 1)
    assert LATE_REPORTS.count == before + 2


def test_the_connector_sees_late_reports_and_the_caller_keeps_them(driver):
    scheduler, seen = driver.scheduler, []
    scheduler.connector.update_connector_output = lambda output: seen.append(set(output.finished_sending))
    driver.end_step(scheduler.schedule(), report := KVConnectorOutput(**SAVED))
    assert report.finished_sending == {"a"}
    assert seen == [{"a"}]


def test_a_report_that_the_connector_adds_ends_only_its_own_hold(driver):
    scheduler = abort_during_its_load(driver)
    with mock.patch.object(scheduler.connector, "update_connector_output") as update:
        update.side_effect = lambda output: setattr(output, "finished_sending", {"a"})
        driver.run_steps()
    assert free_blocks(scheduler) == 2
    driver.run_steps(**LOADED)
    assert free_blocks(scheduler) == 4


def test_a_window_does_not_move_under_an_aborted_load():
    simulate(Setup(windows=(8,)), job("a", 30, 4, Transfers(Load(10, ticks=(6,))), aborts=2))


@pytest.mark.patch("worker.multi-connector-transfers")
@pytest.mark.parametrize("pp", [1, 3])
@pytest.mark.parametrize(
    "plan",
    [
        Transfers(saves=(Save(0, (0,), eager=True), Save(1, (0,), eager=True), Save(2, (5, 1)))),
        Transfers(saves=(Save(0, (1,)), Save(2, (9,))), echo=1),
        Transfers(saves=(Save(0, (1, 6)), Save(1, (9,))), stutter=True),
        Transfers(Load(32, child=2, ticks=(9,)), empty_pull=0),
    ],
    ids=["two early savers", "a child repeats itself", "a rank repeats itself", "a sibling's empty pull"],
)
def test_one_child_never_ends_the_transfer_of_another(plan, pp):
    simulate(Setup(tp=2, pp=pp, block_size=16, transfer=peer.transfer(children=3)), job("a", 40, 1, plan))
