import itertools
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.connectors.ascend_layerwise import loads
from kv_patches.connectors.ascend_layerwise.signals import DONE, FAILED
from kv_patches.verify.harness.handoff.layerwise import fleet

failures = pytest.mark.patch("worker.ascend-layerwise-failures")
parameters = pytest.mark.patch("worker.ascend-parameters")
policies = pytest.mark.parametrize(("policy", "failure"), [("fail", "error"), ("recompute", "right")])
PROMPT = list(range(10))
TIMEOUT_S = 480


@pytest.fixture
def servers():
    with fleet() as servers:
        yield servers


def as_stock(asked):
    return {name: value for name, value in asked.items() if "kv_patches" not in name}


@parameters
@pytest.mark.parametrize("passed_on", [dict, as_stock])
def test_each_prompt_is_served_from_its_own_kv(servers, passed_on):
    prefill, decode = servers.start("kv_producer", token_budget=16), servers.start("kv_consumer")
    lengths = (2, 3, 4, 5, 8, 9, 21)
    for length in lengths:
        prompt = range(length, 2 * length)
        prefill.add(str(length), prompt, passed_on(decode.ask(str(length), prompt)))
    prefill.run()
    assert decode.run() == {str(length): "right" for length in lengths}
    assert decode.computed == len(lengths)
    assert prefill.is_idle
    assert decode.is_idle


@parameters
@policies
@pytest.mark.parametrize(
    ("other", "passed_on"),
    [([7] * 10, dict), (PROMPT[:8], dict), (PROMPT * 2, as_stock), (PROMPT[:3], as_stock)],
)
def test_the_kv_of_another_prompt_is_not_written(servers, policy, failure, other, passed_on):
    prefill = servers.start("kv_producer")
    decode = servers.start("kv_consumer", kv_load_failure_policy=policy)
    prefill.add("mixed-up", other, passed_on(decode.ask("mixed-up", PROMPT)))
    prefill.add("sound", PROMPT, decode.ask("sound", PROMPT))
    prefill.run()
    assert decode.run() == {"mixed-up": failure, "sound": "right"}
    assert prefill.is_idle
    assert decode.is_idle


@failures
@policies
@pytest.mark.parametrize("failing", range(4))
def test_any_failed_write_fails_its_own_load_alone(servers, policy, failure, failing):
    """The long prompt has two chunks of two layers. The other request is the last of its step."""
    prefill = servers.start("kv_producer", token_budget=16)
    broken, sound = (servers.start("kv_consumer", kv_load_failure_policy=policy) for _ in range(2))
    writes = itertools.count()
    servers.wire.is_broken = lambda server: server is broken and next(writes) == failing
    prefill.add("long", range(20), broken.ask("long", range(20)))
    prefill.add("other", PROMPT, sound.ask("other", PROMPT))
    prefill.run()
    assert (broken.run(), sound.run()) == ({"long": failure}, {"other": "right"})
    assert sound.computed == 1
    assert broken.is_idle


@failures
def test_a_failed_load_does_not_end_a_request_that_shares_its_prefix(servers):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer", prefix_caching=True)
    prefill.add("first", PROMPT, decode.ask("first", PROMPT))
    prefill.run()
    decode.run()
    decode.ask("failing", [*PROMPT, 1, 2, 3])
    asked = decode.ask("sharing", [*PROMPT, 4, 5, 6])
    decode.signal(FAILED, "failing", 1, "rank 0")
    decode.run()
    prefill.add("sharing", [*PROMPT, 4, 5, 6], asked)
    prefill.run()
    assert decode.run() == {"first": "right", "failing": "error", "sharing": "right"}


@failures
@policies
@pytest.mark.parametrize("kinds", [(FAILED, DONE), (DONE, FAILED), (FAILED, FAILED)])
def test_a_failed_load_keeps_its_blocks_until_the_last_rank_has_stopped(servers, policy, failure, kinds):
    decode = servers.start("kv_consumer", kv_load_failure_policy=policy)
    decode.ask("load", PROMPT)
    decode.signal(kinds[0], "load", 2, "rank 0")
    decode.run()
    assert not decode.is_idle
    assert not decode.computed
    decode.signal(kinds[1], "load", 2, "rank 1")
    assert decode.run() == {"load": failure}
    assert decode.is_idle


@failures
def test_a_failure_that_comes_before_the_worker_knows_the_load_is_not_lost(servers):
    decode = servers.start("kv_consumer")
    decode.signal(FAILED, "load", 2, "rank 0")
    decode.ask("other", PROMPT)
    decode.ask("load", PROMPT)
    decode.signal(DONE, "load", 2, "rank 1")
    assert decode.run() == {"load": "error"}


@failures
def test_a_restarted_decode_server_is_found_again(servers):
    prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer", engine_id="fixed")
    prefill.add("before", PROMPT, decode.ask("before", PROMPT))
    prefill.run()
    decode.close()
    decode = servers.start("kv_consumer", engine_id="fixed", kv_port=decode.worker.handshake_port)
    for name in ("first", "second"):
        prefill.add(name, PROMPT, decode.ask(name, PROMPT))
        prefill.run()
    assert decode.run() == {"first": "error", "second": "right"}


@failures
def test_a_load_that_does_not_come_fails_on_time_and_its_blocks_wait_for_the_late_write(servers, monkeypatch):
    monkeypatch.setattr(loads, "time", SimpleNamespace(monotonic=lambda: now))
    prefill, decode, now = servers.start("kv_producer"), servers.start("kv_consumer"), 0
    late = decode.ask("late", PROMPT)
    now = TIMEOUT_S - 1
    prefill.add("next", PROMPT, decode.ask("next", PROMPT))
    assert decode.run() == {}
    now = TIMEOUT_S + 1
    assert decode.run() == {"late": "error"}
    prefill.run()
    assert decode.run()["next"] == "right"
    assert not decode.is_idle
    prefill.add("late", PROMPT, late)
    prefill.run()
    decode.run()
    assert decode.is_idle
