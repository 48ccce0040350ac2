import pytest

pytest.importorskip("vllm_omni")

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.assessment import State, assess_all
from kv_patches.runtime.build import Build


@pytest.mark.parametrize(
    ("selected", "brought"),
    [
        ("omni.late-write", {"omni.blocked-receiver"}),
        ("omni.abort-leak", {"omni.shm-cleanup", "omni.buffer-overrun"}),
        ("omni.buffer-overrun", set()),
    ],
)
def test_a_left_out_patch_runs_only_for_one_that_needs_it_and_says_so(selected, brought):
    assessments = assess_all(CATALOGUE, Build.installed(), CATALOGUE.select(selected))
    running = [each for each in assessments if each.state is State.DISABLED and each.hooks]
    assert {each.patch.name for each in running} == brought
    assert all(selected in each.reason for each in running)
