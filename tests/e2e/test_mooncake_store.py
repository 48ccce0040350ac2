"""A server whose pool is too small saves to a real Mooncake store in the background, and loads from it."""

import json
import socket
import sys
from pathlib import Path

import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import Single, ask_all
from tests.e2e.server import FORK, Process, Server, environment, free_port, running
from tests.e2e.workloads import starved_prefill

ROUNDS = 5


class Master(Process):
    def __init__(self, log):
        self.port = free_port()
        command = [Path(sys.executable).with_name("mooncake_master"), "-rpc_address=127.0.0.1"]
        command += [f"-rpc_port={self.port}", f"-metrics_port={free_port()}"]
        super().__init__(command, environment(), log)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(params=["--async-scheduling", "--no-async-scheduling"])
def server(request, model, device, logs, tmp_path):
    master = Master(logs / f"master{request.param}.log")
    store = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"127.0.0.1:{master.port}",
        "protocol": "tcp",
        "device_name": "",
        "global_segment_size": 256 << 20,
        "local_buffer_size": 64 << 20,
    }
    (tmp_path / "store.json").write_text(json.dumps(store))
    connector = {
        "kv_connector": "MooncakeStoreConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lookup_rpc_port": free_port()},
    }
    server = Server(
        model,
        *(request.param, "--kv-transfer-config", json.dumps(connector), *starved_prefill(device)),
        log=logs / f"store{request.param}.log",
        device=device,
        env={**FORK, "MOONCAKE_CONFIG_PATH": str(tmp_path / "store.json")},
    )
    with running(master), running(server):
        yield server


def test_what_is_saved_under_preemption_gives_the_right_answers_then_and_later(server, expected):
    for seed in range(20, 20 + ROUNDS):
        prompts = tiny_model.prompts(24, seed=seed)
        right, preempted = expected(prompts, 2), checks.preemptions(server)
        checks.assert_right(ask_all(Single(server).complete, prompts, max_tokens=2), right)
        assert checks.preemptions(server) > preempted

        # The pool is too small to have kept these prompts, so the store has to supply them.
        loaded = checks.loaded_tokens(server)
        checks.assert_right(ask_all(Single(server).complete, prompts, 1, max_tokens=2), right)
        assert checks.loaded_tokens(server) - loaded > sum(map(len, prompts)) / 2
    checks.assert_alive_and_drained(server)
