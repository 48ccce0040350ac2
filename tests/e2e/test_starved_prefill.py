"""A prefill server whose pool is too small for its load, with the patches and without."""

import pytest

pytest.importorskip("vllm")

from tests.e2e.checks import explained
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, ask_all
from tests.e2e.server import FORK, running
from tests.e2e.workloads import LONG_PROMPTS, starved_prefill


@pytest.fixture
def servers(model, device, logs):
    def start(patches):
        options = {"patches": patches, "device": device, "env": FORK}
        return running(
            PrefillServer(model, *starved_prefill(device), log=logs / f"prefill-{patches}.log", **options),
            DecodeServer(model, log=logs / f"decode-{patches}.log", **options),
        )

    return start


def assert_metrics_show_the_patches(prefill):
    """The scheduler's patches land, and drop output, in the engine core and not in the API server."""
    assert 'kv_patches_applied{patch="scheduler.reused-id"} 1.0' in prefill.get("/metrics").text
    if 'patch="scheduler.kv-delivery"' in prefill.get("/metrics").text:
        assert prefill.metric("kv_patches_stale_outputs_dropped_total") > 0
        assert prefill.output().count("first of kv_patches_stale_outputs_dropped_total") == 1


def test_patched_every_answer_equals_a_single_servers(servers, expected):
    with servers(patches="1") as (prefill, decode):
        answers = ask_all(Pair(prefill, decode).complete, LONG_PROMPTS.prompts)
        assert [answer.tokens for answer in answers] == expected(LONG_PROMPTS.prompts)
        assert prefill.metric("vllm:num_preemptions_total") > 0
        assert decode.metric("vllm:external_prefix_cache_hits_total") == LONG_PROMPTS.prompt_tokens
        assert_metrics_show_the_patches(prefill)
        prefill.wait_until_empty()
        decode.wait_until_empty()
        assert explained(prefill, decode) == set()


@pytest.mark.patch("scheduler.kv-delivery", "worker.mooncake-failures")
def test_stock_hangs_requests_under_pressure_and_once_the_prefill_server_is_dead(servers):
    with servers(patches="0") as (prefill, decode):
        pair = Pair(prefill, decode)
        assert ask_all(pair.complete, [[5] * 40])[0].tokens
        assert explained(prefill, decode) == set()

        # A hung request keeps its blocks on the decode server after both clients have gone.
        answers = ask_all(pair.complete, LONG_PROMPTS.prompts, timeout_s=10)
        assert any(answer.hung for answer in answers)
        assert prefill.metric("vllm:num_preemptions_total") > 0
        assert decode.metric("vllm:kv_cache_usage_perc") > 0
        assert prefill.is_ready()

        # As behind a router that remembers the prefill server from before a restart.
        misled = Pair(prefill, decode)
        misled.engine_id = "gone"
        assert ask_all(misled.complete, [[4] * 40], timeout_s=1)[0].hung
        decode.wait_until(lambda: "remote engine_id gone" in decode.output(), "the failed pull")
        assert "worker.mooncake-failures" in explained(decode)

        prefill.kill()
        answers = ask_all(pair.complete, [[token] * 40 for token in range(6, 14)], timeout_s=5)
        assert [answer.hung for answer in answers] == [True] * 8
