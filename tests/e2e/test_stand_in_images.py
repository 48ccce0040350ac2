"""A Qwen2-VL pair whose decode server is sent a stand-in for each image, with the patches and without."""

import itertools
import json
import uuid
from types import SimpleNamespace

import httpx
import pytest

pytest.importorskip("nixl")

from tests.e2e import checks, tiny_vision_model
from tests.e2e.pair import DecodeServer, NixlServer, PrefillServer
from tests.e2e.server import FORK, MODEL_NAME, running
from tests.e2e.tiny_vision_model import embeddings, filler, image

# With the image's 36 tokens, the prompt ends in its second block, which has the image's last positions.
TEXT = {"type": "text", "text": " ".join(f"t{token}" for token in range(10, 20))}
LONG = 300
# With async scheduling, stock refuses to reset the cache of a decode server that is running a request.
ARGUMENTS = (*tiny_vision_model.ARGUMENTS, "--no-async-scheduling")
_seeds = itertools.count(1)


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return tiny_vision_model.write(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module", params=["nixl", "mooncake"])
def pairs(request, vision_model, device, logs):
    def server(role, patches):
        log = logs / f"stand-ins-{request.param}-{role}-{patches}.log"
        options = {
            "log": log,
            "patches": patches,
            "device": device,
            "env": {**FORK, "VLLM_SERVER_DEV_MODE": "1"},
        }
        if request.param == "nixl":
            return NixlServer(vision_model, role, *ARGUMENTS, **options)
        kind = PrefillServer if role == "kv_producer" else DecodeServer
        return kind(vision_model, *ARGUMENTS, **options)

    stock, patched = ([server(role, patches) for role in ("kv_producer", "kv_consumer")] for patches in "01")
    with running(*stock, *patched):
        yield SimpleNamespace(stock=stock, patched=patched, stock_prefill=[stock[0], patched[1]])
        checks.assert_alive_and_drained(*patched)


def body(part, max_tokens=8, **fields):
    messages = [{"role": "user", "content": [part, TEXT]}]
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"model": MODEL_NAME, "messages": messages, "max_tokens": max_tokens, **greedy, **fields}


def chat(server, *arguments, **fields):
    url = f"{server.url}/v1/chat/completions"
    return httpx.post(url, json=body(*arguments, **fields), timeout=120, trust_env=False, verify=False).json()


def tokens(answer):
    """Of each sample, or else the error's message."""
    return (
        [choice["token_ids"] for choice in answer["choices"]]
        if "choices" in answer
        else answer["error"]["message"]
    )


def alone(pairs, part, max_tokens=8):
    """From a stock server, with no hand-off and nothing from its prefix cache."""
    [answer] = tokens(chat(pairs.stock[0], part, max_tokens, cache_salt=uuid.uuid4().hex))
    return answer


def hand_off(prefill, part):
    """The decode leg's `kv_transfer_params`."""
    named = {} if isinstance(prefill, NixlServer) else {"transfer_id": uuid.uuid4().hex}
    answer = chat(prefill, part, 1, kv_transfer_params={"do_remote_decode": True, **named})
    if isinstance(prefill, NixlServer):
        return answer["kv_transfer_params"]
    source = {"remote_bootstrap_addr": prefill.bootstrap_url, "remote_engine_id": prefill.engine_id()}
    return {"do_remote_prefill": True, **named, **source}


def route(pair, to_prefill, to_decode, **fields):
    return tokens(chat(pair[1], to_decode, kv_transfer_params=hand_off(pair[0], to_prefill), **fields))


def preempted(pair, to_prefill, to_decode):
    """The tokens and the error of a streamed answer that loses its KV after the first token."""
    prefill, decode = pair
    asked = body(to_decode, LONG, stream=True, kv_transfer_params=hand_off(prefill, to_prefill))
    with (
        httpx.Client(base_url=decode.url, timeout=120, trust_env=False, verify=False) as client,
        client.stream("POST", "/v1/chat/completions", json=asked) as response,
    ):
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        first = next(events)
        client.post("/reset_prefix_cache?reset_running_requests=true").raise_for_status()
        events = [first, *events]
    stream = [
        token
        for event in events
        for each in event.get("choices", ())
        for token in each.get("token_ids") or ()
    ]
    return stream, events[-1].get("error", {}).get("message")


@pytest.mark.parametrize("which", ["stock", "patched", "stock_prefill"])
def test_a_leg_with_a_stand_in_is_loaded_and_gets_the_real_images_answer(pairs, which):
    pair = getattr(pairs, which)
    for real, stand_in in ((image, filler), (image, embeddings), (embeddings, filler)):
        part, before = real(next(_seeds)), checks.loaded_tokens(pair[1])
        assert route(pair, part, stand_in(next(_seeds))) == [alone(pairs, part)]
        assert checks.loaded_tokens(pair[1]) - before > tiny_vision_model.POSITIONS


def test_only_stock_answers_one_image_from_the_kv_of_another_with_the_same_stand_in(pairs):
    parts = [image(next(_seeds)) for _ in range(2)]
    expected = [[alone(pairs, part)] for part in parts]
    assert [route(pairs.stock, part, filler(0)) for part in parts] != expected
    assert [route(pairs.patched, part, filler(0)) for part in parts] == expected
    assert [route(pairs.stock_prefill, part, filler(0)) for part in parts] == expected


def test_every_sample_gets_the_real_images_answer(pairs):
    part = image(next(_seeds))
    answers = route(pairs.patched, part, filler(next(_seeds)), n=3, temperature=1, top_k=1)
    assert answers == 3 * [alone(pairs, part)]


def test_after_a_preemption_stock_goes_on_from_the_stand_in_and_patched_says_why_it_cannot(pairs):
    part = image(next(_seeds))
    expected = alone(pairs, part, LONG)
    stream, error = preempted(pairs.stock, part, filler(next(_seeds)))
    assert error is None and stream != expected
    for pair in (pairs.patched, pairs.stock_prefill):
        stream, error = preempted(pair, part, filler(next(_seeds)))
        assert "stand-in" in error and stream == expected[: len(stream)]


def test_embeddings_that_both_servers_were_given_outlast_a_preemption(pairs):
    part, before = embeddings(next(_seeds)), checks.preemptions(pairs.patched[1])
    assert preempted(pairs.patched, part, part) == (alone(pairs, part, LONG), None)
    assert checks.preemptions(pairs.patched[1]) > before


def test_a_leg_that_needs_its_prompt_computed_gets_an_error_that_says_why(pairs):
    assert "stand-in" in route(pairs.patched, image(next(_seeds)), filler(next(_seeds)), prompt_logprobs=0)


def test_two_real_images_are_still_compared(pairs):
    seen, asked = image(next(_seeds)), image(next(_seeds))
    answer = route(pairs.patched, seen, asked)
    is_computed = isinstance(pairs.patched[0], NixlServer)  # With Mooncake the load fails.
    assert answer == [alone(pairs, asked)] if is_computed else isinstance(answer, str)
