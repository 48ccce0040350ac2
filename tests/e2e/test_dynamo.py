"""A stock NIXL pair and a patched one under real NVIDIA Dynamo, with `n=2` and a starved prefill pool."""

import re

import pytest

pytest.importorskip("vllm")
pytest.importorskip("dynamo.frontend")

from tests.e2e import checks, dynamo, tiny_model
from tests.e2e.pair import ask_all
from tests.e2e.server import running
from tests.e2e.workloads import starved_prefill

# No block comes back by the end of its lease.
LEASE_S = 3600
# With chunks of 64 tokens, the second sample of most of these ends before the first.
CHUNKED = [tiny_model.prompts(1, length, length, seed=length)[0] for length in (70, 100, 135, 170)]
BURST = tiny_model.prompts(24, 70, 300, seed=40)


@pytest.fixture(scope="module")
def deployment(model, device, logs, tmp_path_factory):
    """The front end, and the prefill and the decode worker of the models "stock" and "patched"."""
    folder = tmp_path_factory.mktemp("dynamo")
    model, discovery = dynamo.chat_model(model, folder / "model"), folder / "discovery"
    front = dynamo.FrontEnd(discovery, logs / "dynamo.log")

    def worker(name, mode, *arguments):
        options = {"patches": str(int(name == "patched")), "device": device, "lease_s": LEASE_S}
        options["extra"] = {"kv_checksum": "report"}
        log = logs / f"dynamo-{name}-{mode}.log"
        return dynamo.Worker(model, name, mode, *arguments, discovery=discovery, log=log, **options)

    pairs = {
        name: (worker(name, "prefill", *starved_prefill(device)), worker(name, "decode"))
        for name in ("stock", "patched")
    }

    def goes_through_both(name):
        """The front end learns of each worker a little after it is up."""
        ask_all(front.complete, [[9, 9]], model=name)
        return pairs[name][1].metrics().get("vllm:external_prefix_cache_hits_total")

    with running(front, *pairs["stock"], *pairs["patched"]):
        for name in pairs:
            front.wait_until(lambda name=name: goes_through_both(name), f"the {name} pair", 120)
        yield front, pairs


def computed(server):
    """The prompt tokens that neither a load nor the prefix cache has spared it."""
    pattern = r'^vllm:prompt_tokens_by_source_total{.*source="local_compute".*} (\S+)$'
    [count] = re.findall(pattern, server.get("/metrics").text, re.MULTILINE)
    return float(count)


def twice(answers):
    return [(tokens, tokens) for tokens in answers]


def test_patched_serves_and_loads_what_stock_does_and_keeps_no_block(deployment, expected):
    front, pairs = deployment
    on_decode = {}
    for name, (_, decode) in pairs.items():
        before = computed(decode)
        checks.assert_right(ask_all(front.complete, CHUNKED, 1, model=name, n=2), twice(expected(CHUNKED)))
        decode.wait_until_empty()
        on_decode[name] = computed(decode) - before
    assert on_decode["patched"] <= on_decode["stock"] <= 2 * len(CHUNKED)
    checks.assert_alive_and_drained(*pairs["patched"])


def test_each_metric_is_on_a_patched_workers_page_once(deployment):
    front, pairs = deployment
    prefill, decode = pairs["patched"]
    before = decode.metric("kv_patches_checked_loads_total")
    ask_all(front.complete, tiny_model.prompts(1, 100, 100, seed=41), model="patched")
    assert decode.metric("kv_patches_checked_loads_total") == before + 1
    assert decode.metric("kv_patches_corrupt_loads_total") == 0
    for worker in (prefill, decode):
        series = re.findall(r"^(kv_patches_.*) \S+$", worker.get("/metrics").text, re.MULTILINE)
        assert len(series) == len(set(series))
        assert worker.metric("kv_patches_info") == 1
        assert worker.metric("kv_patches_active") > 0
        # The alerts divide by it.
        assert worker.metric("vllm:request_success_total") > 0
    address = f"127.0.0.1:{prefill.env['VLLM_NIXL_SIDE_CHANNEL_PORT']}"
    assert f'peer="{address}"' in decode.get("/metrics").text
    assert "kv_patches_" not in pairs["stock"][1].get("/metrics").text


def test_patched_serves_a_burst_in_which_stock_runs_out_of_blocks(deployment, expected):
    front, pairs = deployment
    (prefill, decode), right = pairs["patched"], twice(expected(BURST))
    before = computed(decode)
    checks.assert_right(ask_all(front.complete, BURST, model="patched", n=2), right)
    checks.assert_alive_and_drained(prefill, decode)
    assert checks.preemptions(prefill) > 0
    assert computed(decode) - before <= 2 * len(BURST)

    # Both samples hold their blocks on stock, and the decode worker reads and releases only one's.
    answers = ask_all(front.complete, BURST, len(BURST), model="stock", n=2, timeout_s=5)
    assert [answer.tokens for answer in answers] != right
    assert pairs["stock"][0].metric("vllm:kv_cache_usage_perc") > 0
