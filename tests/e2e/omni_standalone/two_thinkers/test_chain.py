"""What a client gets from the stages, directly and through the coordinator."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.omni_standalone.rig import (
    chat_audio,
    chat_body,
    codes_in,
)
from tests.e2e.omni_standalone.two_thinkers.calls import CODES, PROMPT, inline, spoken


def test_32_concurrent_requests_give_the_orchestrated_audio(servers, other_thinker):
    prompts = [" ".join(f"w{1 + (n * 7 + i) % 50}" for i in range(1 + n % 9)) for n in range(32)]
    thinkers = [servers.thinker, other_thinker] * 16

    def chained(thinker, prompt):
        return servers.vocoder.run(kv_transfer_params=thinker.handle(prompt)).raise_for_status().content

    with ThreadPoolExecutor(32) as pool:
        expected = [chat_audio(reply) for reply in pool.map(servers.orchestrated.chat, prompts)]
        assert list(pool.map(chained, thinkers, prompts)) == expected
    assert len(set(expected)) == 32


def test_an_ordinary_server_has_no_route_and_gives_no_handle(servers):
    assert servers.orchestrated.run(stage_output=inline([1])).status_code == 404
    assert "/v1/stage/run" not in servers.orchestrated.get("/openapi.json").json()["paths"]
    reply = servers.orchestrated.chat(PROMPT)
    assert reply.json()["kv_transfer_params"] is None
    assert codes_in(chat_audio(reply)) == CODES


@pytest.mark.parametrize("modalities", [["text", "audio"], ["audio"]])
def test_a_chat_for_audio_gets_text_and_a_small_handle(thinker, vocoder, modalities):
    reply = thinker.chat(PROMPT, modalities=modalities).json()
    assert reply["choices"][0]["message"]["content"].split() == ["w10", "w11", "w12", "w13", "w14"]
    assert len(json.dumps(reply["kv_transfer_params"])) < 300
    assert spoken(vocoder, reply["kv_transfer_params"]) == CODES


def test_a_streamed_chat_has_the_handle_beside_its_finish_reason(thinker, vocoder):
    *events, done = thinker.chat(PROMPT, stream=True).text.strip().split("\n\n")
    [chunk] = [json.loads(event[6:]) for event in events if "kv_transfer_params" in event]
    assert done == "data: [DONE]"
    assert chunk["choices"][0]["finish_reason"] == "length"
    assert spoken(vocoder, chunk["kv_transfer_params"]) == CODES


def test_a_chat_ended_by_a_stop_string_has_a_handle(thinker, vocoder):
    handle = thinker.handle(PROMPT, stop=["w12"], max_tokens=40)
    # The engine runs on until the API server's abort reaches it.
    assert spoken(vocoder, handle)[:5] == [3, 4, 9, 10, 11]


@pytest.mark.parametrize("path", ["/v1/stage/run", "/v1/audio/speech"])
def test_a_speech_reply_has_a_handle(thinker, vocoder, path):
    reply = thinker.http.post(path, json={"model": "model", "input": PROMPT, "voice": "any"}).json()
    assert reply["finished"] is True
    assert spoken(vocoder, reply["kv_transfer_params"]) == CODES
    assert codes_in(vocoder.run(stage_output=reply["stage_output"]).content) == CODES


def test_the_coordinator_answers_like_the_orchestrated_pipeline(servers, coordinator):
    expected = chat_audio(servers.orchestrated.chat(PROMPT))
    for _ in range(2):
        assert chat_audio(coordinator.post("/v1/chat/completions", json=chat_body(PROMPT))) == expected
    assert coordinator.post("/v1/audio/speech", json={"input": PROMPT}).content == expected

    events = coordinator.post("/v1/chat/completions", json=chat_body(PROMPT, stream=True)).text.split("\n\n")
    *text, audio = [json.loads(event[6:])["choices"][0] for event in events if event.startswith("data: {")]
    assert "".join(choice["delta"]["content"] for choice in text).split()[-1] == "w14"
    assert [choice["finish_reason"] for choice in (*text, audio)] == [None] * len(text) + ["length"]
    assert base64.b64decode(audio["delta"]["content"]) == expected

    refused = coordinator.post("/v1/audio/speech", json={"input": PROMPT, "speed": 9})
    assert refused.status_code == 400
    assert "speed" in refused.json()["error"]
