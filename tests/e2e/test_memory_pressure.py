"""A pair with async scheduling and both pools too small, on several releases.

The tests share the servers, and the last kills one.
"""

import asyncio
import copy
import socket
import uuid

import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, Single, ask_all
from tests.e2e.server import FORK, running
from tests.e2e.workloads import pool

TIMEOUT_S = 10
"""The connector's own."""
# The prompts of this many clients fit the decode pool, and their answers do not.
CLIENTS = 8


@pytest.fixture(scope="module")
def pair(model, device, logs):
    options = {"device": device, "env": {**FORK, "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(TIMEOUT_S)}}
    prefill = PrefillServer(
        model,
        *("--async-scheduling", *pool(640, device), "--long-prefill-token-threshold", 16),
        log=logs / "prefill-pressure.log",
        **options,
    )
    decode = DecodeServer(
        model, "--async-scheduling", *pool(1280, device), log=logs / "decode-pressure.log", **options
    )
    with running(prefill, decode):
        yield Pair(prefill, decode)


@pytest.mark.parametrize("shared", [0, 64], ids="{}-shared-tokens".format)
def test_when_both_servers_preempt_every_answer_equals_a_single_servers(pair, expected, shared):
    [prefix] = tiny_model.prompts(1, shared, shared)
    prompts = [prefix + rest for rest in tiny_model.prompts(16, 70, 120, seed=10 + shared)]
    before = [checks.preemptions(server) for server in pair.servers], checks.loaded_tokens(pair.decode)

    answers = ask_all(pair.complete, prompts, CLIENTS, max_tokens=128)

    checks.assert_right(answers, expected(prompts, 128))
    checks.assert_alive_and_drained(*pair.servers)
    assert all(checks.preemptions(server) > n for server, n in zip(pair.servers, before[0], strict=True))
    assert checks.loaded_tokens(pair.decode) - before[1] >= sum(len(prompt) - shared for prompt in prompts)


def test_when_the_prompts_fit_neither_pool_each_request_gets_its_answer_or_an_error(pair, expected):
    """Each server can fill up with requests that wait for the other, until the connector's timeout."""
    prompts = tiny_model.prompts(24, 100, 300, seed=11)
    before = checks.preemptions(pair.prefill)

    answers = ask_all(pair.complete, prompts, 16, timeout_s=120)

    checks.assert_right_or_failed(answers, expected(prompts))
    checks.assert_alive_and_drained(*pair.servers)
    assert any(answer.tokens for answer in answers)
    assert checks.preemptions(pair.prefill) > before


def test_a_pull_from_nowhere_fails_its_request_and_the_server_lives(pair, expected):
    prompts = tiny_model.prompts(4, 70, 120, seed=12)
    nowhere = Pair(copy.copy(pair.prefill), pair.decode)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        nowhere.engine_id = "gone"
        nowhere.prefill.bootstrap_url = "http://{}:{}".format(*refusing.getsockname())
        answer = asyncio.run(nowhere.ask_decode(uuid.uuid4().hex, prompts[0], timeout_s=30))

    assert answer.failed
    checks.assert_right(ask_all(pair.complete, prompts), expected(prompts))
    checks.assert_alive_and_drained(*pair.servers)


def test_when_the_prefill_server_dies_its_pulls_fail_and_the_decode_server_lives(pair, expected):
    prompts = tiny_model.prompts(4, 70, 120, seed=13)

    async def pulls():
        waiting = asyncio.gather(*(pair.ask_decode(uuid.uuid4().hex, prompt) for prompt in prompts))
        await asyncio.to_thread(
            pair.decode.wait_until, lambda: pair.decode.metric("vllm:kv_cache_usage_perc"), "the pulls"
        )
        pair.prefill.kill()
        return await waiting

    assert all(answer.failed for answer in asyncio.run(pulls()))
    checks.assert_right(ask_all(Single(pair.decode).complete, prompts), expected(prompts))
    checks.assert_alive_and_drained(pair.decode)
