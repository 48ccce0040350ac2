"""Two servers whose pools are too small share a real Mooncake store, whose master is then killed."""

import asyncio
from functools import partial

import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import Single, ask_all, gather
from tests.e2e.server import FORK, Server, running
from tests.e2e.store import Master, store_connector, transfer_config
from tests.e2e.workloads import starved_prefill

ROUNDS = 3


@pytest.fixture(scope="module")
def master(logs):
    with running(Master(logs / "master.log")) as [master]:
        yield master


@pytest.fixture(scope="module")
def servers(master, model, device, logs):
    """The first schedules asynchronously and recomputes a failed load. The second does neither."""

    def server(scheduling, policy):
        connector = transfer_config({**store_connector(), "kv_load_failure_policy": policy})
        arguments = (scheduling, *connector, *starved_prefill(device))
        log = logs / f"store{scheduling}.log"
        return Server(model, *arguments, log=log, device=device, env={**FORK, **master.variables})

    with running(server("--async-scheduling", "recompute"), server("--no-async-scheduling", "fail")) as both:
        yield both


@pytest.mark.parametrize("first", [0, 1], ids=["async", "sync"])
def test_what_one_server_saves_under_preemption_gives_the_other_the_right_answers(servers, first, expected):
    saver, loader = servers[first], servers[1 - first]
    for seed in range(20 + first, 20 + 2 * ROUNDS, 2):
        prompts = tiny_model.prompts(24, seed=seed)
        right, preempted = expected(prompts, 2), checks.preemptions(saver)
        checks.assert_right(ask_all(Single(saver).complete, prompts, max_tokens=2), right)
        assert checks.preemptions(saver) > preempted

        loaded = checks.loaded_tokens(loader)
        checks.assert_right(ask_all(Single(loader).complete, prompts, 4, max_tokens=2), right)
        assert checks.loaded_tokens(loader) - loaded > sum(map(len, prompts)) / 2
    checks.assert_alive_and_drained(*servers)


def test_no_answer_is_wrong_when_the_master_is_killed_or_afterwards(master, servers, expected):
    stored, new = tiny_model.prompts(16, seed=30), tiny_model.prompts(8, seed=31)
    prompts, right = stored + new, expected(stored + new, 2)
    ask_all(Single(servers[0]).complete, stored, max_tokens=2)

    async def ask_then_kill(server, prompt):
        answer = await Single(server).complete(prompt, max_tokens=2)
        master.kill()
        return answer

    async def kill_under_load():
        return await asyncio.gather(*(gather(partial(ask_then_kill, each), prompts, 8) for each in servers))

    recomputing, failing = asyncio.run(kill_under_load())
    checks.assert_right(recomputing, right)
    checks.assert_right_or_failed(failing, right)
    for server in servers:
        checks.assert_right(ask_all(Single(server).complete, prompts, max_tokens=2), right)
        assert server.metric("kv_patches_store_outages_total")
    checks.assert_alive_and_drained(*servers, limit_s=60)
