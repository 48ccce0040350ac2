"""Seeded schedules on every scheduler of the installed engines."""

import importlib.util

import pytest

from tests.ut import each_scheduler

pytestmark = pytest.mark.patch("scheduler.reused-id")
SCHEDULES = "tests.ut.scheduler.schedules"


def test_every_stream_equals_the_request_run_alone_and_nothing_hangs_or_leaks(pytestconfig):
    count = 100 if "not slow" in pytestconfig.getoption("markexpr") else 1000
    for scheduler, report in each_scheduler.run(SCHEDULES, count).items():
        assert report["failures"] == {}, scheduler
        assert report["preempting"] > count / 3, f"{scheduler} was under too little pressure"


@pytest.mark.slow
@pytest.mark.patch("scheduler.stale-output")
def test_stock_fails_the_simulation():
    for scheduler, report in each_scheduler.run(SCHEDULES, 100, patches="0").items():
        assert report["failures"], scheduler


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("vllm_ascend"), reason="needs vllm-ascend")
def test_the_patches_hold_when_vllm_ascend_loads_first():
    for scheduler, report in each_scheduler.run(SCHEDULES, 100, engine_first=True).items():
        assert report["failures"] == {}, scheduler
