"""Seeded schedules on every scheduler of the installed engines. `-m slow` runs 1,000 on each."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.patch("scheduler.reused-id")


def failures(count, plugin_first=True, **environment):
    """In a process of its own, since importing vllm-ascend or vllm-omni changes vLLM for good."""
    command = [sys.executable, "-m", "tests.ut.scheduler.run_schedules", str(count)]
    command += [] if plugin_first else ["--engine-first"]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_stream_equals_the_request_run_alone_and_nothing_hangs_or_leaks(count):
    for scheduler, report in failures(count).items():
        assert report["failures"] == {}, scheduler
        assert report["preempting"] > count / 3, f"{scheduler} was under too little pressure"


@pytest.mark.slow
@pytest.mark.patch("scheduler.stale-output")
def test_stock_fails_the_simulation():
    for scheduler, report in failures(200, KV_PATCHES="0").items():
        assert report["failures"], scheduler


@pytest.mark.skipif(not importlib.util.find_spec("vllm_ascend"), reason="needs vllm-ascend")
def test_the_patches_hold_when_vllm_ascend_loads_first():
    for scheduler, report in failures(100, plugin_first=False).items():
        assert report["failures"] == {}, scheduler
