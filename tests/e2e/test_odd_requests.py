"""Bodies that do not make one hand-off for one prompt, through vllm-router to a real pair."""

import asyncio

import httpx
import pytest

pytest.importorskip("vllm_router")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, NixlPair, NixlServer, Pair, PrefillServer, Router, post
from tests.e2e.server import FORK, running

PROMPTS = tiny_model.prompts(8, 70, 140, seed=14)
# The servers' own limits are 30 s and more, so blocks that are free sooner have been released.
RELEASED_S = 10


@pytest.fixture(scope="module", params=["nixl", "mooncake"])
def deployment(request, model, device, logs):
    def options(side):
        env = {**FORK, "VLLM_SERVER_DEV_MODE": "1"}
        return {"log": logs / f"odd-{request.param}-{side}.log", "device": device, "env": env}

    if request.param == "nixl":
        servers = [NixlServer(model, role, **options(role)) for role in ("kv_producer", "kv_consumer")]
    else:
        servers = [PrefillServer(model, **options("prefill")), DecodeServer(model, **options("decode"))]
    with running(*servers), running(Router(*servers, log=options("router")["log"])) as [router]:
        yield router, *servers


def choices(server, prompt, **fields):
    answer = asyncio.run(post(server, prompt, 8, 30, **fields))
    assert answer.body, answer
    return answer.body["choices"]


def tokens(server, prompt, **fields):
    return [tuple(choice["token_ids"]) for choice in choices(server, prompt, **fields)]


def test_a_list_of_prompts_is_answered_prompt_by_prompt_also_when_asked_again(deployment, expected):
    router, prefill, decode = deployment
    prompts = [PROMPTS[0][:40], PROMPTS[1][:40], PROMPTS[2]]
    assert tokens(router, prompts) == tokens(decode, prompts) == expected(prompts)
    checks.assert_alive_and_drained(prefill, decode, limit_s=RELEASED_S)


def test_every_sample_is_loaded(deployment, expected):
    router, prefill, decode = deployment
    before = checks.loaded_tokens(decode)
    assert tokens(router, PROMPTS[3], n=3, temperature=1, top_k=1) == 3 * expected([PROMPTS[3]])
    checks.assert_alive_and_drained(prefill, decode, limit_s=RELEASED_S)
    assert checks.loaded_tokens(decode) - before == 3 * len(PROMPTS[3])


def test_prompt_logprobs_are_the_prompts(deployment):
    router, prefill, decode = deployment

    def scores(server):
        [choice] = choices(server, PROMPTS[4], prompt_logprobs=0)
        return [entry["logprob"] for each in choice["prompt_logprobs"][1:] for entry in each.values()]

    assert scores(router) == pytest.approx(scores(prefill), abs=1e-2)
    checks.assert_alive_and_drained(prefill, decode, limit_s=RELEASED_S)


def test_a_first_token_that_stops(deployment, expected):
    router, prefill, decode = deployment
    [answer] = expected([PROMPTS[5]])
    assert tokens(router, PROMPTS[5], stop_token_ids=answer[:1]) == [answer[:1]]
    checks.assert_alive_and_drained(prefill, decode, limit_s=RELEASED_S)


def test_a_pause_during_a_load(deployment, expected):
    _, prefill, decode = deployment
    prompt = PROMPTS[6]

    async def paused():
        if isinstance(prefill, NixlServer):
            pair = NixlPair(prefill, decode)
            hand_off = (await pair.ask_prefill(prompt)).body["kv_transfer_params"]
        else:
            pair, hand_off = Pair(prefill, decode), "paused"
            await pair.ask_prefill(hand_off, prompt)
        async with httpx.AsyncClient(base_url=decode.url, timeout=30, trust_env=False) as client:
            with prefill.frozen():
                answer = asyncio.create_task(pair.ask_decode(hand_off, prompt))
                while not decode.metric("vllm:kv_cache_usage_perc") and not answer.done():
                    await asyncio.sleep(0.05)
                pause = asyncio.create_task(client.post("/pause?mode=keep"))
                await asyncio.wait([pause], timeout=1)
            await pause
            (await client.post("/resume")).raise_for_status()
        return await answer

    checks.assert_right([asyncio.run(paused())], expected([prompt]))
    checks.assert_alive_and_drained(prefill, decode, limit_s=RELEASED_S)
