"""A NIXL pair with one stock side does no worse than a stock pair. The tests run in order."""

import asyncio
import contextlib
import itertools

import pytest

pytest.importorskip("nixl")

from tests.e2e import checks
from tests.e2e.nixl_faults import LEASE_S, overwrite, short_prompts
from tests.e2e.pair import NixlPair, NixlServer, ask_all
from tests.e2e.server import FORK, running
from tests.e2e.workloads import pool

STOCK, PATCHED = "0", "1"
SIDES = [(STOCK, STOCK), (STOCK, PATCHED), (PATCHED, STOCK)]
RIGHT, FAILED, HUNG, WRONG = range(4)
_SEEDS = itertools.count(40)


@pytest.fixture(scope="module")
def pairs(model, device, logs):
    def server(role, patches):
        name, options = f"{role}-{patches}", {"lease_s": LEASE_S, "device": device, "env": FORK}
        options |= {"patches": patches, "engine_id": name, "log": logs / f"{name}.log"}
        return NixlServer(model, role, *pool(768, device), **options)

    prefills = {patches: server("kv_producer", patches) for patches in (STOCK, PATCHED)}
    decodes = {patches: server("kv_consumer", patches) for patches in (STOCK, PATCHED)}
    with running(*prefills.values(), *decodes.values()):
        pairs = [NixlPair(prefills[prefill], decodes[decode]) for prefill, decode in SIDES]
        for pair in pairs:
            ask_all(pair.complete, short_prompts(1, next(_SEEDS)))
        yield pairs


def first_legs(pairs):
    prompts = short_prompts(len(pairs), next(_SEEDS))
    return [
        (asyncio.run(pair.ask_prefill(prompt)).body["kv_transfer_params"], prompt)
        for pair, prompt in zip(pairs, prompts, strict=True)
    ]


def second_legs(pairs, legs, expected, timeout_s=60):
    async def ask():
        return await asyncio.gather(
            *(pair.ask_decode(*leg, timeout_s=timeout_s) for pair, leg in zip(pairs, legs, strict=True))
        )

    answers = zip(asyncio.run(ask()), expected([prompt for _, prompt in legs]), strict=True)
    return [
        RIGHT if answer.tokens == right else FAILED if answer.failed else HUNG if answer.hung else WRONG
        for answer, right in answers
    ]


def prefill_servers(pairs):
    return {pair.prefill for pair in pairs}


def reuse_blocks(pairs):
    for prefill in prefill_servers(pairs):
        prefill.wait_until_empty()
        overwrite(prefill)


def assert_no_worse(pairs, outcomes):
    assert max(outcomes) == outcomes[0], dict(zip(SIDES, outcomes, strict=True))
    checks.assert_alive_and_drained(*{server for pair in pairs for server in pair.servers})


def test_a_healthy_pair_loads_every_prompt_and_frees_it_before_the_lease_ends(pairs, expected):
    for pair in pairs:
        prompts, before = short_prompts(6, next(_SEEDS)), checks.loaded_tokens(pair.decode)
        expired = pair.prefill.output().count("Releasing expired")
        checks.assert_right(ask_all(pair.complete, prompts, concurrency=3), expected(prompts))
        checks.assert_alive_and_drained(*pair.servers)
        assert checks.loaded_tokens(pair.decode) - before >= sum(len(prompt) - 1 for prompt in prompts)
        assert pair.prefill.output().count("Releasing expired") == expired


def test_a_leg_that_comes_after_the_lease(pairs, expected):
    legs = first_legs(pairs)
    reuse_blocks(pairs)
    outcomes = second_legs(pairs, legs, expected)
    assert outcomes[0] != RIGHT
    assert_no_worse(pairs, outcomes)


def test_a_leg_that_is_sent_again(pairs, expected):
    legs = first_legs(pairs)
    assert set(second_legs(pairs, legs, expected)) == {RIGHT}
    reuse_blocks(pairs)
    outcomes = second_legs(pairs, legs, expected)
    assert outcomes[0] != RIGHT
    assert_no_worse(pairs, outcomes)
    overwrite(pairs[0].prefill)  # It logs the late read at its next step.
    assert "worker.nixl-leases" in checks.explained(pairs[0].prefill)


def test_a_frozen_prefill_server(pairs, expected):
    legs = first_legs(pairs)
    with contextlib.ExitStack() as stack:
        for prefill in prefill_servers(pairs):
            stack.enter_context(prefill.frozen())
        outcomes = second_legs(pairs, legs, expected, timeout_s=3 * LEASE_S)
    assert outcomes[:2] == [HUNG, FAILED]
    assert_no_worse(pairs, outcomes)


def test_a_prefill_server_that_restarts_under_its_engine_id(pairs, expected):
    old = first_legs(pairs)
    for prefill in prefill_servers(pairs):
        prefill.restart()
    reuse_blocks(pairs)
    for legs in (old, first_legs(pairs), first_legs(pairs)):
        assert_no_worse(pairs, second_legs(pairs, legs, expected))
