"""Real bytes through vllm-ascend's connector and the real Mooncake TCP transport."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.patch("dcp.block-mapping")


def faults(setting, pytestconfig, script="over_tcp"):
    run = subprocess.run(
        [sys.executable, "-m", f"tests.e2e.dcp.{script}"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"KV_PATCHES": setting},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


def test_every_layout_arrives_whole(pytestconfig):
    found = faults("dcp", pytestconfig)
    assert len(found) >= 6  # Of ten. 0.18 has neither Mamba state nor kernel blocks.
    assert {layout: wrong for layout, wrong in found.items() if wrong} == {}


def test_stock_loses_the_second_stages_layers(pytestconfig):
    assert "wrong KV in layers.2" in faults("0", pytestconfig)["MLA, TP2/DCP2/PP2 to TP2/DCP2"][0]


@pytest.mark.parametrize(("setting", "result", "lands_later"), [("dcp", 0, False), ("0", -1, True)])
def test_a_read_from_a_frozen_peer_returns_only_once_it_has_ended(setting, result, lands_later, pytestconfig):
    assert faults(setting, pytestconfig, "stalled_read") == {"result": result, "lands_later": lands_later}
