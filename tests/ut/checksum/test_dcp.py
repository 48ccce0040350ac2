"""The check across vllm-ascend's layouts of TP, PP and DCP, with the mapping patches and without."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("vllm_ascend")

from tests.ut.checksum import dcp_layouts

pytestmark = pytest.mark.patch("worker.kv-checksum", "dcp.block-mapping")


@pytest.fixture
def tps(pytestconfig):
    return (1, 2, 4) if pytestconfig.getoption("--all-selections") else (1, 2)


def may_be_unchecked(layout):
    """A Mamba state needs equal TP. Up to 0.23, an indexer under DCP has other slots than its layer."""
    from kv_patches.verify.harness.dcp.caches import INDEXER_IS_A_LAYER

    return "Mamba" in layout or ("indexer" in layout and not INDEXER_IS_A_LAYER)


def test_no_layout_that_is_served_rightly_raises_an_alarm(tps):
    found = dcp_layouts.outcomes(tps)
    print(Counter(found.values()))
    others = {layout: verdict for layout, (_, verdict) in found.items() if verdict != "sound"}
    assert {
        layout: each for layout, each in others.items() if each == "corrupt" or not may_be_unchecked(layout)
    } == {}
    assert len(others) < len(found) / 3


def test_without_the_mapping_patches_each_silently_wrong_layout_raises_an_alarm(tps):
    env = os.environ | {"KV_PATCHES": "worker.kv-checksum"}
    command = [sys.executable, "-m", dcp_layouts.__name__, json.dumps(tps)]
    printed = subprocess.check_output(command, env=env, text=True)
    found = json.loads(printed.partition(dcp_layouts.MARK)[2].splitlines()[0])
    print(Counter(map(tuple, found.values())))
    missed = {
        layout: verdict for layout, (is_wrong, verdict) in found.items() if is_wrong != (verdict == "corrupt")
    }
    assert {
        layout: each
        for layout, each in missed.items()
        if each in ("sound", "corrupt") or not may_be_unchecked(layout)
    } == {}
    assert any(verdict == "corrupt" for _, verdict in found.values())
