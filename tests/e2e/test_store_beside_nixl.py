"""A starved prefill server has NIXL and a real Mooncake store under `MultiConnector`."""

import pytest

pytest.importorskip("vllm")
pytest.importorskip("nixl")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import NixlPair, NixlServer, ask_all
from tests.e2e.server import FORK, running
from tests.e2e.store import Master, store_connector
from tests.e2e.workloads import starved_prefill


def test_hand_offs_are_right_whether_computed_or_loaded_and_after_the_master_is_killed(
    model, device, logs, expected
):
    master = Master(logs / "master-nixl.log")
    prefill = NixlServer(
        model,
        "kv_producer",
        *("--async-scheduling", *starved_prefill(device)),
        beside=[store_connector()],
        on_failure="recompute",
        log=logs / "prefill-store.log",
        device=device,
        env={**FORK, **master.variables},
    )
    # Without a prefix cache, it reads every block of every hand-off.
    decode = NixlServer(
        model,
        "kv_consumer",
        "--no-enable-prefix-caching",
        log=logs / "decode-store.log",
        device=device,
        env=FORK,
    )
    prompts = tiny_model.prompts(24, seed=40)
    right, pair = expected(prompts, 4), NixlPair(prefill, decode)
    with running(master), running(prefill, decode):
        checks.assert_right(ask_all(pair.complete, prompts, max_tokens=4), right)
        assert checks.preemptions(prefill)

        loaded = checks.loaded_tokens(prefill)
        checks.assert_right(ask_all(pair.complete, prompts, 4, max_tokens=4), right)
        assert checks.loaded_tokens(prefill) - loaded > sum(map(len, prompts)) / 2

        master.kill()
        checks.assert_right(ask_all(pair.complete, prompts, max_tokens=4), right)
        assert checks.loaded_tokens(decode) > 2.9 * sum(map(len, prompts))
        checks.assert_alive_and_drained(prefill, decode, limit_s=60)
