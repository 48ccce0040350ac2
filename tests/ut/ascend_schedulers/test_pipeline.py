"""vllm-ascend's PP, where each request waits for its token before its next step."""

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import simulate


@pytest.mark.parametrize("tick", [2, 3])
def test_a_request_that_resumes_before_its_dropped_output_is_in_waits_for_its_token(tick):
    default, *_ = variants().values()
    assert simulate(default(Setup(pp=2)), job("a", 4, 8), resets=(tick,)).preemptions
