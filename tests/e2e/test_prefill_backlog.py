"""A prefill backlog outlasts the connector's timeout. No process is frozen, and no link fails.

Without `worker.mooncake-pulls` the prefill worker serves 20 pulls at a time, and a pull's timeout starts with
its turn. So the decode server gives up on pulls that the worker has yet to serve, and that it then writes to.
"""

import asyncio

import httpx
import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, Single, gather
from tests.e2e.server import FORK, running
from tests.e2e.workloads import pool

TIMEOUT_S = 25
GIVES_UP_S = TIMEOUT_S + 60
"""When the decode worker stops waiting for an answer."""
IN_TURNS = "-worker.mooncake-pulls"
BACKLOG = tiny_model.prompts(100, 30, 31, seed=30)
# They stay in the prefix cache, in the blocks that the backlog had.
UNRELATED = tiny_model.prompts(14, 330, 331, seed=31)


@pytest.fixture
def pair(model, device, logs):
    env = {**FORK, "VLLM_SERVER_DEV_MODE": "1", "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(TIMEOUT_S)}
    blocks = pool(160 * (128 if device == "npu" else 32), device)
    with running(
        PrefillServer(model, log=logs / "prefill-backlog.log", device=device, env=env, patches=IN_TURNS),
        DecodeServer(model, *blocks, log=logs / "decode-backlog.log", device=device, env=env),
    ) as servers:
        yield Pair(*servers)


def tell(server, path):
    httpx.post(server.url + path, timeout=30, trust_env=False).raise_for_status()


def test_late_writes_leave_the_decode_servers_other_requests_alone(pair, expected):
    right, alone = expected(UNRELATED), Single(pair.decode).complete

    async def run():
        assert (await pair.complete([5] * 40)).tokens
        tell(pair.prefill, "/pause?mode=keep&clear_cache=false")
        prefills, decodes = [], []
        for index, prompt in enumerate(BACKLOG):
            prefills.append(asyncio.create_task(pair.ask_prefill(f"late{index}", prompt, 3 * GIVES_UP_S)))
            decodes.append(asyncio.create_task(pair.ask_decode(f"late{index}", prompt, 8, GIVES_UP_S + 30)))
            # The pulls of one step would share one turn.
            await asyncio.sleep(0.1)
        failures = await asyncio.gather(*decodes)
        assert all(answer.failed for answer in failures)
        # Some pulls have not had their turn, so the prefill worker will still try to write to their blocks.
        pair.decode.wait_until_empty()
        assert pair.decode.metric("kv_patches_closed_transfer_engines_total")
        checks.assert_right(await gather(alone, UNRELATED, 1), right)

        tell(pair.prefill, "/resume")
        return await asyncio.gather(*prefills)

    checks.assert_right(asyncio.run(run()), expected(BACKLOG, 1))
    checks.assert_alive_and_drained(*pair.servers, limit_s=GIVES_UP_S)
    cached = pair.decode.metric("vllm:prefix_cache_hits_total")
    checks.assert_right(asyncio.run(gather(alone, UNRELATED[::-1], 1)), right[::-1])
    assert pair.decode.metric("vllm:prefix_cache_hits_total") > cached
    checks.assert_right(asyncio.run(gather(pair.complete, BACKLOG[:8])), expected(BACKLOG[:8]))
    checks.assert_alive_and_drained(*pair.servers)
