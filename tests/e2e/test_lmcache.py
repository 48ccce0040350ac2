"""A starved server saves to a real LMCache server, through the `lmcache` package's own connector."""

import json
import socket
import sys

import pytest

pytest.importorskip("vllm")
pytest.importorskip("lmcache")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import Single, ask_all
from tests.e2e.server import FORK, Process, Server, environment, free_port, running
from tests.e2e.workloads import starved_prefill


class CacheServer(Process):
    def __init__(self, log, device):
        self.port = free_port()
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", "127.0.0.1"]
        command += ["--port", self.port, "--chunk-size", 128 if device == "npu" else 32]
        command += ["--l1-size-gb", 0.25, "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        command += ["--supported-transfer-mode", "auto"]
        super().__init__([*command, "--disable-observability"], environment(device), log)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def cache(device, logs):
    with running(CacheServer(logs / "lmcache.log", device)) as [cache]:
        yield cache


@pytest.fixture
def server(cache, model, device, logs):
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": cache.port},
    }
    arguments = (
        "--async-scheduling",
        "--kv-transfer-config",
        json.dumps(connector),
        *starved_prefill(device),
    )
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
