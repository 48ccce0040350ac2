"""A prefill leg whose logits have a NaN."""

import importlib.util

import pytest

pytest.importorskip("vllm.utils.hashing")
if importlib.util.find_spec("vllm_ascend"):
    pytest.skip("these connectors are vLLM's", allow_module_level=True)

from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import TO_PREFILL, RoutedNixl
from kv_patches.verify.harness.nans import overflow_after

pytestmark = pytest.mark.patch("worker.nan-logits")
PROMPT = list(range(10, 23))
BODY, SOUND = {"prompt": PROMPT}, {"prompt": PROMPT[::-1]}


def test_nixl_hands_nothing_off_and_the_error_says_why():
    with overflow_after(tuple(PROMPT[:6])), RoutedNixl() as pair:
        leg = pair.finish(pair.post(pair.prefill, {**BODY, "max_tokens": 1}, TO_PREFILL))
        assert (leg.outcome, leg.hand_off) == ("error", None)
        assert "NaN" in leg.streams[0].endings[0].stop_reason
        assert pair.route(SOUND).outcome == "right"
        assert pair.taken_blocks() == (0, 0)


@pytest.mark.parametrize(("policy", "outcome"), [("recompute", "right"), ("fail", "error")])
def test_a_mooncake_decode_leg_hears_that_no_kv_comes(policy, outcome):
    with overflow_after(), RoutedMooncake(kv_load_failure_policy=policy) as pair:
        sending, pulling = pair.legs()
        decode = pair.post(pair.decode, BODY, pulling)
        with overflow_after(tuple(PROMPT[:6])):
            prefill = pair.finish(pair.post(pair.prefill, {**BODY, "max_tokens": 1}, sending))
        pair.run(lambda: decode.done, steps=500)  # For 3 s, the pull waits for a retry of the prefill leg.
        assert (prefill.outcome, decode.outcome) == ("error", outcome)
        assert pair.route(SOUND).outcome == "right"
        assert pair.taken_blocks() == (0, 0)
