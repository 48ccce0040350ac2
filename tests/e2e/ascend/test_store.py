"""`AscendStoreConnector` on a real `mooncake_master`, alone and beside `MooncakeConnectorV1`."""

import json
from pathlib import Path

import pytest

from kv_patches.verify.harness.host import free_port
from tests.e2e import checks, tiny_model
from tests.e2e.ascend.servers import BLOCK_SIZE, AscendServer, connector_config
from tests.e2e.pair import NixlPair, Single, ask_all
from tests.e2e.server import running
from tests.e2e.store import Master

STARVED = ("--num-gpu-blocks-override", 10, "--long-prefill-token-threshold", 64, "--async-scheduling")
PROMPTS = tiny_model.prompts(24, 140, 600, seed=50)
WHOLE_BLOCKS = sum((len(prompt) - 1) // BLOCK_SIZE * BLOCK_SIZE for prompt in PROMPTS)


@pytest.fixture
def master(tmp_path):
    master = Master(tmp_path / "master.log")
    file = Path(master.variables["MOONCAKE_CONFIG_PATH"])
    file.write_text(json.dumps(json.loads(file.read_text()) | {"protocol": "ascend"}))
    with running(master):
        yield master


def store(role, **settings):
    extra = {"backend": "mooncake", "lookup_rpc_port": str(free_port()), **settings}
    return {"kv_connector": "AscendStoreConnector", "kv_role": role, "kv_connector_extra_config": extra}


@pytest.fixture
def server(model, device, master, tmp_path, patches):
    def make(name, connector, *arguments):
        options = {
            "log": tmp_path / f"{name}.log",
            "patches": patches,
            "device": device,
            "env": master.variables,
        }
        return AscendServer(model, "--no-enable-prefix-caching", *arguments, connector=connector, **options)

    return make


HANGS = pytest.mark.xfail(raises=AssertionError, reason="a stock server's requests hang")


@pytest.mark.parametrize(
    ("load_async", "patches"),
    [(False, "1"), (True, "1"), pytest.param(False, "0", marks=HANGS)],
    ids=["sync", "async", "stock"],
)
def test_what_a_starved_server_saves_gives_another_the_right_answers_until_the_master_dies(
    master, server, expected, load_async
):
    right = expected(PROMPTS, 2)
    recomputing = {**store("kv_both", load_async=load_async), "kv_load_failure_policy": "recompute"}
    with running(server("saver", store("kv_both"), *STARVED), server("loader", recomputing, *STARVED)) as (
        saver,
        loader,
    ):
        checks.assert_right(ask_all(Single(saver).complete, PROMPTS, max_tokens=2), right)
        assert checks.preemptions(saver)
        checks.assert_right(ask_all(Single(loader).complete, PROMPTS, 4, max_tokens=2), right)
        assert checks.loaded_tokens(loader) > WHOLE_BLOCKS / 2

        async def ask_then_kill(prompt):
            answer = await Single(loader).complete(prompt, max_tokens=2)
            master.kill()
            return answer

        checks.assert_right(ask_all(ask_then_kill, PROMPTS[:8], 4), right[:8])
        checks.assert_alive_and_drained(saver, loader, limit_s=60)


@pytest.mark.parametrize("patches", ["1", "0"], ids=["patched", "stock"])
def test_a_starved_prefill_server_with_the_store_beside_mooncake_hands_off_the_right_kv(server, expected):
    children = [connector_config("MooncakeConnectorV1", "kv_producer"), store("kv_producer")]
    both = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    both["kv_connector_extra_config"] = {"connectors": children}
    decode = server("decode", connector_config("MooncakeConnectorV1", "kv_consumer"))
    pair, right = NixlPair(server("prefill", both, *STARVED), decode), expected(PROMPTS)
    with running(*pair.servers):
        for _ in range(2):
            loaded = checks.loaded_tokens(pair.prefill)
            checks.assert_right(ask_all(pair.complete, PROMPTS), right)
        assert checks.preemptions(pair.prefill)
        assert checks.loaded_tokens(pair.prefill) - loaded > WHOLE_BLOCKS / 2
        assert checks.loaded_tokens(decode) == 2 * sum(map(len, PROMPTS))
        checks.assert_alive_and_drained(*pair.servers)
