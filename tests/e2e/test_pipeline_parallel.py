"""A prefill server with PP 2 on the V1 runner, async scheduling, and a pool that is too small."""

import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, ask_all
from tests.e2e.server import FORK, running
from tests.e2e.workloads import LONG_PROMPTS, starved_prefill

pytestmark = pytest.mark.devices(2)


def test_every_stage_resumes_a_request_that_was_preempted_in_its_last_step(model, device, logs, expected):
    prefill = PrefillServer(
        model,
        *("--pipeline-parallel-size", 2, "--async-scheduling", *starved_prefill(device)),
        log=logs / "prefill-pp.log",
        device=device,
        env={**FORK, "VLLM_USE_V2_MODEL_RUNNER": "0"},
    )
    decode = DecodeServer(model, log=logs / "decode-pp.log", device=device, env=FORK)
    # Two prompts advance side by side. At some length, the shorter is preempted in its last step.
    rounds = [
        tiny_model.prompts(1, 500, 500, seed=length) + tiny_model.prompts(1, length, length, seed=length + 1)
        for length in range(200, 440, 16)
    ]
    with running(prefill, decode):
        pair = Pair(prefill, decode)
        for prompts in (*rounds, LONG_PROMPTS.prompts):
            checks.assert_right(ask_all(pair.complete, prompts), expected(prompts))
        checks.assert_alive_and_drained(prefill, decode)
        assert checks.preemptions(prefill) > 0
        assert prefill.metric("kv_patches_stale_outputs_dropped_total") > 0
