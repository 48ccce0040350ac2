"""Real `NixlPushConnector` servers, a stock pair beside a patched one. The tests run in order."""

import asyncio
import uuid

import pytest

pytest.importorskip("nixl")
pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import NixlServer, Single, ask_all, post
from tests.e2e.server import FORK, running
from tests.ut.simulation.stock_limits import before


class PushPair:
    """Sends both legs at once under one request id, and from 0.36 one `transfer_id`."""

    def __init__(self, prefill, decode):
        self.servers = self.prefill, self.decode = prefill, decode

    async def complete(self, prompt, prefill_prompt=None):
        name = uuid.uuid4().hex
        legs = self.ask_prefill(name, prefill_prompt or prompt), self.ask_decode(name, prompt)
        return (await asyncio.gather(*legs))[1]

    async def ask_prefill(self, name, prompt):
        params = {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": name}
        return await post(self.prefill, prompt, 1, 120, request_id=name, kv_transfer_params=params)

    async def ask_decode(self, name, prompt, timeout_s=120):
        params = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": name,
            "remote_engine_id": "prefill",
            "remote_request_id": name,
            "remote_host": "127.0.0.1",
            "remote_port": int(self.prefill.env["VLLM_NIXL_SIDE_CHANNEL_PORT"]),
            "tp_size": 1,
        }
        return await post(self.decode, prompt, 8, timeout_s, request_id=name, kv_transfer_params=params)


@pytest.fixture(scope="module")
def pairs(model, device, logs):
    def server(name, role, patches):
        options = {"connector": "NixlPushConnector", "device": device, "env": FORK, "patches": patches}
        return NixlServer(model, role, engine_id=name, log=logs / f"push-{name}-{patches}.log", **options)

    stock, patched = (
        PushPair(server("prefill", "kv_producer", patches), server("decode", "kv_consumer", patches))
        for patches in "01"
    )
    with running(*stock.servers, *patched.servers):
        yield stock, patched


def test_plain_requests_load_as_much_as_on_stock(pairs, expected):
    prompts = tiny_model.prompts(12, 70, 300, seed=61)
    for pair in pairs:
        checks.assert_right(ask_all(pair.complete, prompts, concurrency=6), expected(prompts))
        checks.assert_alive_and_drained(*pair.servers)
    assert [checks.loaded_tokens(pair.decode) for pair in pairs] == 2 * [sum(map(len, prompts))]


def test_a_prefix_hit_on_the_decode_server_gets_the_rest_of_the_prompt(pairs, expected):
    prompts, answers, loaded = tiny_model.prompts(4, 200, 300, seed=62), [], []
    for pair in pairs:
        ask_all(Single(pair.decode).complete, [prompt[:140] for prompt in prompts], max_tokens=1)
        so_far = checks.loaded_tokens(pair.decode)
        answers.append([answer.tokens for answer in ask_all(pair.complete, prompts)])
        loaded.append(checks.loaded_tokens(pair.decode) - so_far)
    assert [each == expected(prompts) for each in answers] == [not before("0.28"), True]
    assert 0 < loaded[0] == loaded[1] < sum(map(len, prompts))


def test_the_blocks_return_if_the_prefill_server_never_gets_the_request(pairs):
    stock, patched = pairs
    for pair in pairs:
        assert asyncio.run(pair.ask_decode("lost", tiny_model.prompts(1, 200, 200, seed=63)[0], 5)).hung
    checks.assert_alive_and_drained(*patched.servers)
    assert stock.decode.metric("vllm:kv_cache_usage_perc") > 0


def test_another_prompts_kv_is_not_used(pairs, expected):
    prompt, other = tiny_model.prompts(2, 150, 150, seed=64)
    stock, patched = (asyncio.run(pair.complete(prompt, other)) for pair in pairs)
    assert patched.failed and stock.tokens not in (None, *expected([prompt]))
    checks.assert_alive_and_drained(*pairs[1].servers, limit_s=90)
