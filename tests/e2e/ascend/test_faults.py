"""A starved prefill pool, clients that leave, and a peer that is killed, with each Mooncake connector.

A patched pair goes through all of them in turn. A stock pair shows those that it does not survive.
"""

import asyncio
import contextlib
import functools
import time

import pytest

from kv_patches.runtime import ASCEND, release
from kv_patches.runtime.build import Build
from tests.e2e import checks, tiny_model
from tests.e2e.ascend.layerwise import LayerwisePair
from tests.e2e.ascend.servers import AscendServer, connector_config
from tests.e2e.pair import NixlPair, ask_all, gather, post
from tests.e2e.server import ServerError, running

V1, LAYERWISE, V2, PUSH = "MooncakeConnectorV1", "MooncakeLayerwiseConnector", "MooncakeConnectorV2", "push"
CONNECTORS = [V1, LAYERWISE] if release(ASCEND, "<0.35").holds(Build.installed()) else [V2, PUSH]
TIMEOUT_S = 20
"""For which a prefill server keeps KV that nobody reads, and a decode server waits for KV that nobody has."""
STARVED = ("--num-gpu-blocks-override", 10, "--long-prefill-token-threshold", 64, "--async-scheduling")
LONG = tiny_model.prompts(16, 140, 600, seed=40)
SHORT = tiny_model.prompts(4, 40, 250, seed=41)


@contextlib.contextmanager
def started(connector, patches, model, device, logs):
    def server(role, *arguments):
        extra = {V2: {"kv_lease_duration": TIMEOUT_S}, PUSH: {"use_layerwise": True}}.get(connector, {})
        settings = {"kv_load_failure_policy": "fail", "kv_connector_extra_config": extra}
        timeouts = "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "VLLM_NIXL_ABORT_REQUEST_TIMEOUT"
        return AscendServer(
            model,
            "--no-enable-prefix-caching",
            *arguments,
            connector=connector_config(V2 if connector == PUSH else connector, role, **settings),
            log=logs / f"{connector}-{role}-{patches}.log",
            patches=patches,
            device=device,
            env=dict.fromkeys(timeouts, str(TIMEOUT_S)),
        )

    kind = LayerwisePair if connector in (LAYERWISE, PUSH) else NixlPair
    pair = kind(server("kv_producer", *STARVED), server("kv_consumer"))
    with running(*pair.servers), pair.proxy() if kind is LayerwisePair else contextlib.nullcontext():
        yield pair


@pytest.fixture(scope="module", params=CONNECTORS)
def pair(request, model, device, logs):
    with started(request.param, "1", model, device, logs) as pair:
        yield pair


@pytest.fixture(scope="module")
def right(expected):
    """Gives the single server's tokens for prompts of this file."""
    tokens = dict(zip(map(tuple, LONG + SHORT), expected(LONG + SHORT), strict=True))
    return lambda prompts: [tokens[tuple(prompt)] for prompt in prompts]


def assert_serves(pair, prompts, right, concurrency=4):
    """With every answer right, and from loaded KV."""
    loaded = checks.loaded_tokens(pair.decode)
    checks.assert_right(ask_all(pair.complete, prompts, concurrency, timeout_s=2 * TIMEOUT_S), right(prompts))
    assert checks.loaded_tokens(pair.decode) - loaded >= sum(len(prompt) - 1 for prompt in prompts)


def test_a_starved_prefill_server_hands_off_each_prompts_own_kv(pair, right):
    assert_serves(pair, SHORT[:1], right)
    assert_serves(pair, LONG, right, concurrency=8)
    assert checks.preemptions(pair.prefill)
    checks.assert_alive_and_drained(*pair.servers)


def test_clients_that_leave_at_any_time_keep_no_block(pair, right):
    async def leave_or_stay():
        leaving = (pair.complete(prompt, 200, 0.005 * 1.7**index) for index, prompt in enumerate(LONG[:12]))
        return await asyncio.gather(gather(pair.complete, SHORT, 2, timeout_s=4 * TIMEOUT_S), *leaving)

    stayed, *left = asyncio.run(leave_or_stay())
    checks.assert_right(stayed, right(SHORT))
    assert any(answer.hung for answer in left)
    if isinstance(pair, LayerwisePair):
        # This client leaves before the proxy has had the decode server's call, so no prefill leg is sent.
        pair.takes_calls.clear()
        assert asyncio.run(pair.complete(LONG[0], timeout_s=2)).hung
        pair.takes_calls.set()
    checks.assert_alive_and_drained(*pair.servers, limit_s=3 * TIMEOUT_S)
    assert_serves(pair, SHORT, right)


def test_a_decode_leg_that_comes_after_its_kv_has_expired_fails(pair, right):
    if isinstance(pair, LayerwisePair):
        pytest.skip("its decode leg comes first")
    hand_off = asyncio.run(pair.ask_prefill(SHORT[0])).body["kv_transfer_params"]

    def has_expired():
        time.sleep(2)
        asyncio.run(post(pair.prefill, SHORT[1][:2], 1, 60))  # An idle server frees nothing.
        return pair.prefill.metric("vllm:kv_cache_usage_perc") == 0

    pair.prefill.wait_until(has_expired, "the hand-off to expire", 3 * TIMEOUT_S)
    assert_serves(pair, LONG[:4], right, concurrency=1)
    late = asyncio.run(pair.ask_decode(hand_off, SHORT[0]))
    assert late.failed, f"it is answered {late.tokens}, and {right(SHORT[:1])[0]} is right"
    checks.assert_alive_and_drained(*pair.servers)


@pytest.mark.parametrize("side", ["decode", "prefill"])
def test_a_killed_server_fails_only_its_requests_and_is_used_again_after_its_restart(pair, side, right):
    killed = getattr(pair, side)

    async def ask_then_kill(prompt):
        answer = await pair.complete(prompt, timeout_s=4 * TIMEOUT_S)
        killed.kill()
        return answer

    for answer, tokens in zip(ask_all(ask_then_kill, LONG[:6], 4), right(LONG[:6]), strict=True):
        assert answer.tokens == tokens or answer.error
    killed.restart()
    assert_serves(pair, SHORT, right)
    checks.assert_alive_and_drained(*pair.servers, limit_s=3 * TIMEOUT_S)


FAULTS = {
    "starved": test_a_starved_prefill_server_hands_off_each_prompts_own_kv,
    "leaving": test_clients_that_leave_at_any_time_keep_no_block,
    "late": test_a_decode_leg_that_comes_after_its_kv_has_expired_fails,
    **{
        side: functools.partial(
            test_a_killed_server_fails_only_its_requests_and_is_used_again_after_its_restart, side=side
        )
        for side in ("decode", "prefill")
    },
}
FAILS_ON_STOCK = {
    V1: ["late"],
    LAYERWISE: ["starved", "leaving", "prefill"],
    V2: ["starved"],
    PUSH: [],
}


@pytest.mark.parametrize(
    ("connector", "fault"), [(each, fault) for each in CONNECTORS for fault in FAILS_ON_STOCK[each]]
)
def test_a_stock_pair_does_not_pass(connector, fault, model, device, logs, right):
    with started(connector, "0", model, device, logs) as pair:
        assert_serves(pair, SHORT[:1], right)
        with pytest.raises((AssertionError, ServerError)) as failure:
            FAULTS[fault](pair=pair, right=right)
    print(failure.value)
