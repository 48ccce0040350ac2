"""A starved server saves to a real LMCache server, through the `lmcache` package's own connector."""

import json
import socket
import sys

import pytest

pytest.importorskip("vllm")
pytest.importorskip("lmcache")

import numpy as np
from safetensors.numpy import save_file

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


def connected_to(cache):
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": cache.port},
    }
    return "--kv-transfer-config", json.dumps(connector)


@pytest.fixture
def server(cache, model, device, logs):
    arguments = "--async-scheduling", *connected_to(cache), *starved_prefill(device)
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


def write_adapter(folder, seed):
    """It changes every layer's keys and values. The result is for `--lora-modules`."""
    random, targets = np.random.default_rng(seed), ["k_proj", "v_proj"]
    shapes = {"lora_A": (8, tiny_model.HIDDEN), "lora_B": (tiny_model.HIDDEN // 2, 8)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.{half}.weight": (
            random.normal(0, 0.2, shape).astype("float32")
        )
        for layer in range(tiny_model.LAYERS)
        for target in targets
        for half, shape in shapes.items()
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return f"{folder.name}={folder}"


def test_each_adapter_loads_its_own_kv_and_no_others(cache, model, device, logs, tmp_path):
    adapters = write_adapter(tmp_path / "red", 1), write_adapter(tmp_path / "blue", 2)
    arguments = (
        "--no-enable-prefix-caching",
        "--enable-lora",
        "--max-lora-rank",
        8,
        "--lora-modules",
        *adapters,
    )
    server = Server(model, *connected_to(cache), *arguments, log=logs / "lora.log", device=device, env=FORK)
    prompts = tiny_model.prompts(4, 100, 120)

    def ask(adapter, **fields):
        """The answers, and the tokens that were loaded for them."""
        loaded = checks.loaded_tokens(server)
        answers = ask_all(Single(server).complete, prompts, 1, model=adapter, **fields)
        assert all(each.tokens for each in answers)
        return [each.tokens for each in answers], checks.loaded_tokens(server) - loaded

    with running(server):
        blue, _ = ask("blue", cache_salt="alone")
        red, _ = ask("red")
        assert red != blue
        assert ask("red") == (red, 4 * 96)
        assert ask("blue") == (blue, 0)
        assert ask("blue") == (blue, 4 * 96)
        checks.assert_alive_and_drained(server)
