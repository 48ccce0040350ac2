"""TP 2 on both sides, with both pools too small. The tests share the servers, and the last kills one."""

import asyncio
import uuid

import pytest

pytest.importorskip("vllm")

from tests.e2e import probe
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, Single, ask_all, gather
from tests.e2e.server import FORK, running
from tests.e2e.workloads import CRASH, DISCONNECTS, LONG_ANSWERS, pool

TIMEOUT_S = 15
"""The connector's own."""
LIMIT_S = TIMEOUT_S + 10
# The prompts of this many clients fit the decode pool. With more, each server could fill up with
# requests that wait for the other, until the timeout.
CLIENTS = 8
WORKERS_COUNTER = "kv_patches_failed_loads_reported_total"


def pytest_generate_tests(metafunc):
    """A host with one accelerator runs them with one rank, whose worker is still a process of its own."""
    two = pytest.param(2, marks=pytest.mark.devices(2))
    counts = [two] if metafunc.config.getoption("--device") == "cpu" else [1, two]
    metafunc.parametrize("ranks", counts, ids="tp{}".format, scope="module")


@pytest.fixture(scope="module")
def pair(ranks, model, device, logs, expected):
    arguments = ("--tensor-parallel-size", ranks, "--distributed-executor-backend", "mp", *probe.ARGUMENTS)
    env = {**probe.ENVIRONMENT, "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(TIMEOUT_S)}
    prefill = PrefillServer(
        model,
        *arguments,
        *pool(640, device),
        *("--long-prefill-token-threshold", 16),
        log=logs / f"prefill-tp{ranks}.log",
        device=device,
        env={**env, **FORK},
    )
    decode = DecodeServer(
        model,
        *arguments,
        *pool(1280, device),
        log=logs / f"decode-tp{ranks}.log",
        device=device,
        env={**env, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
    )
    with running(prefill, decode):
        yield Pair(prefill, decode)


def logged_by(process, server):
    """The lines of the processes whose names start like this."""
    return "\n".join(line for line in server.output().splitlines() if line.startswith(f"({process}"))


def test_the_plugin_reaches_every_forked_process(pair, ranks):
    probe.assert_workers_are_patched(pair.prefill, ranks)
    # The engine core was forked, so it has the plugin from its parent and does not load it again.
    core = logged_by("EngineCore", pair.prefill)
    assert "Initializing a V1 LLM engine" in core
    assert "kv-patches: on" not in core
    assert core.count("kv-patches: can act in this server: ") == 1


def test_the_plugin_reaches_every_spawned_process(pair, ranks):
    probe.assert_workers_are_patched(pair.decode, ranks)
    core = logged_by("EngineCore", pair.decode)
    assert "kv-patches: on" in core
    [active] = [line for line in core.splitlines() if "kv-patches: can act in this server: " in line]
    assert "worker.rank-count" in active


def test_under_memory_pressure_every_answer_equals_a_single_servers(pair, expected):
    answers = ask_all(
        pair.complete, LONG_ANSWERS.prompts, CLIENTS, max_tokens=LONG_ANSWERS.max_tokens, timeout_s=120
    )
    assert [answer.tokens for answer in answers] == expected(LONG_ANSWERS.prompts, LONG_ANSWERS.max_tokens)
    assert pair.decode.metric("vllm:external_prefix_cache_hits_total") >= LONG_ANSWERS.prompt_tokens
    for server in (pair.prefill, pair.decode):
        assert server.metric("vllm:num_preemptions_total") > 0
        server.wait_until_empty()


def test_clients_that_disconnect_in_mid_transfer_leave_nothing_behind(pair, expected):
    prompts = DISCONNECTS.prompts

    async def leaves_before_the_prefill(prompt):
        transfer_id = uuid.uuid4().hex
        assert (await pair.ask_decode(transfer_id, prompt, timeout_s=2)).hung
        return transfer_id

    async def leave_at_any_moment():
        clients = (
            pair.complete(prompt, 200, 0.02 * 1.4**index) for index, prompt in enumerate(prompts[4:16])
        )
        return await asyncio.gather(*clients)

    abandoned = ask_all(leaves_before_the_prefill, prompts[:4])
    # The pulls are withdrawn, so their blocks return long before the timeout.
    pair.decode.wait_until_empty(TIMEOUT_S / 2)
    for transfer_id, prompt in zip(abandoned, prompts, strict=False):
        assert asyncio.run(pair.ask_prefill(transfer_id, prompt)).tokens

    assert any(answer.hung for answer in asyncio.run(leave_at_any_moment()))
    pair.decode.wait_until_empty(LIMIT_S)
    pair.prefill.wait_until_empty(LIMIT_S)
    # These find in the prefix cache whatever the abandoned transfers left there.
    assert [answer.tokens for answer in ask_all(pair.complete, prompts, CLIENTS)] == expected(prompts)


def test_when_the_prefill_server_is_killed_each_request_gets_its_answer_or_an_error(pair, ranks, expected):
    stranded, prompts = CRASH.prompts[:2], CRASH.prompts[2:]
    answered = []
    reported_before = pair.decode.metrics().get(WORKERS_COUNTER, 0)

    async def complete(prompt):
        answered.append(answer := await pair.complete(prompt, timeout_s=LIMIT_S))
        if len(answered) == CLIENTS:
            pair.prefill.kill()
        return answer

    async def run():
        # These two pulls are certain to be open at the kill, as the prefill server never gets the prompts.
        waiting = [pair.ask_decode(uuid.uuid4().hex, prompt, timeout_s=LIMIT_S) for prompt in stranded]
        return await asyncio.gather(gather(complete, prompts, CLIENTS - 2), *waiting)

    answers, *stranded_answers = asyncio.run(run())
    for answer, tokens in zip(answers, expected(prompts), strict=True):
        assert answer.tokens == tokens or answer.error.startswith("500")
    assert all(answer.tokens for answer in answered[:CLIENTS])
    assert all(answer.error.startswith("500") for answer in (*stranded_answers, *answers[-CLIENTS:]))
    pair.decode.wait_until_empty(LIMIT_S)

    # Only the workers count this, and /metrics adds them up. A load open at the kill may fail on one rank.
    first = f"first of {WORKERS_COUNTER}"
    assert logged_by("Worker", pair.decode).count(first) == pair.decode.output().count(first) == ranks
    failed = sum(answer.error is not None for answer in (*answers, *stranded_answers))
    reported = pair.decode.metric(WORKERS_COUNTER) - reported_before
    assert ranks * (failed - CLIENTS) <= reported <= ranks * failed

    alone = ask_all(Single(pair.decode).complete, CRASH.prompts, CLIENTS)
    assert [answer.tokens for answer in alone] == expected(CRASH.prompts)
