"""A starved server saves to a real LMCache server, through the `lmcache` package's own connector."""

import pytest

pytest.importorskip("vllm")
pytest.importorskip("lmcache")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import Single, ask_all
from tests.e2e.server import FORK, Server, running
from tests.e2e.store import CacheServer, lmcache_connector, transfer_config
from tests.e2e.workloads import starved_prefill


@pytest.fixture
def cache(device, logs):
    with running(CacheServer(logs / "lmcache.log", device)) as [cache]:
        yield cache


@pytest.fixture
def server(cache, model, device, logs):
    arguments = "--async-scheduling", *transfer_config(lmcache_connector(cache)), *starved_prefill(device)
    server = Server(model, *arguments, log=logs / "lmcache-vllm.log", device=device, env=FORK)
    with running(server):
        yield server


def test_what_is_saved_under_preemption_gives_the_right_answers_then_and_later(server, expected):
    for seed in (30, 31):
        prompts = tiny_model.prompts(16, seed=seed)
        right, preempted = expected(prompts, 2), checks.preemptions(server)
        checks.assert_right(ask_all(Single(server).complete, prompts, max_tokens=2), right)
        assert checks.preemptions(server) > preempted

        # The pool is too small to have kept these prompts, so the cache has to supply them.
        loaded = checks.loaded_tokens(server)
        checks.assert_right(ask_all(Single(server).complete, prompts, 1, max_tokens=2), right)
        assert checks.loaded_tokens(server) - loaded > sum(map(len, prompts)) / 2
    checks.assert_alive_and_drained(server)
