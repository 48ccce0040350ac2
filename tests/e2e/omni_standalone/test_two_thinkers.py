"""Two thinkers and one vocoder, by handle over Mooncake, beside the orchestrated pipeline."""

import base64
import io
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.e2e.omni_standalone.rig import (
    INPUT_WAIT_S,
    MAX_MODEL_LEN,
    OmniServer,
    chat_audio,
    chat_body,
    codes_in,
)
from tests.e2e.server import Process, free_port, running

PROMPT, CODES = "w3 w4 w9", [3, 4, 9, 10, 11, 12, 13]
PAYLOAD_OF_15_MB = "w0 " * 150
COORDINATOR = Path(__file__).parents[3] / "examples/omni_stages/coordinator.py"


@pytest.fixture(scope="module")
def servers(folder, device):
    def server(name, *flags, **options):
        return OmniServer(folder, name, "toy_chat", *flags, device=device, **options)

    servers = SimpleNamespace(
        orchestrated=server("orchestrated"),
        thinker=server("thinker", stage=0),
        other_thinker=server("other_thinker", stage=0),
        vocoder=server("vocoder", stage=1),
    )
    with running(*vars(servers).values()):
        yield servers


@pytest.fixture(scope="module")
def coordinator(servers, folder):
    port, thinkers = free_port(), f"{servers.thinker.url},{servers.other_thinker.url}"
    command = [
        sys.executable,
        COORDINATOR,
        "--port",
        port,
        "--stage",
        thinkers,
        "--stage",
        servers.vocoder.url,
    ]
    with (
        running(Process(command, os.environ, folder / "coordinator.log")) as [process],
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        process.wait_until(lambda: "Uvicorn running" in process.output(), "start-up")
        yield client


@pytest.fixture
def thinker(servers):
    return servers.thinker


@pytest.fixture
def vocoder(servers):
    return servers.vocoder


def inline(codes):
    return {"codes": {"audio": codes}}


def spoken(vocoder, handle):
    return codes_in(vocoder.run(kv_transfer_params=handle).raise_for_status().content)


def assert_refused(response, status, words):
    assert response.status_code == status, response.text
    assert set(response.json()) == {"error", "request_id"}
    assert response.json()["request_id"] == response.headers["X-Request-Id"]
    assert words in response.json()["error"]


def test_32_concurrent_requests_give_the_orchestrated_audio(servers):
    prompts = [" ".join(f"w{1 + (n * 7 + i) % 50}" for i in range(1 + n % 9)) for n in range(32)]
    thinkers = [servers.thinker, servers.other_thinker] * 16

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


@pytest.mark.parametrize(
    "output", [inline([[1, 2], [3, 4]]), inline([1, 3, 2, 4]), {"codes.audio": [[1, 2], [3, 4]]}]
)
def test_inline_codes_are_decoded_one_codebook_after_another(vocoder, output):
    response = vocoder.run(stage_output=output, request_id="my request")
    assert codes_in(response.content) == [1, 3, 2, 4]
    assert response.headers["X-Request-Id"] == "my request"
    assert response.headers["Content-Type"] == "audio/wav"


def test_codes_may_fill_the_model(vocoder):
    assert codes_in(vocoder.run(stage_output=inline([63] * MAX_MODEL_LEN)).content) == [63] * MAX_MODEL_LEN


@pytest.mark.parametrize(("name", "container"), [("FLAC ", "FLAC"), ("mp3", "MP3"), ("opus", "OGG")])
def test_the_format_is_honoured(vocoder, name, container):
    import soundfile

    audio = vocoder.run(stage_output=inline([9] * 80), response_format=name).raise_for_status().content
    assert soundfile.info(io.BytesIO(audio)).format == container


def test_speed_is_honoured_whichever_stage_is_told(thinker, vocoder):
    def samples(**body):
        return len(vocoder.run(**body).raise_for_status().content) // 2

    assert samples(stage_output=inline([9] * 80), response_format="pcm") == 8000
    assert samples(stage_output=inline([9] * 80), response_format="pcm", speed=2) == 4000
    reply = thinker.run(input=PROMPT, response_format="pcm", speed=0.5).json()
    assert samples(**reply) == 1400
    assert samples(stage_output=reply["stage_output"]) == 1400
    assert samples(stage_output=reply["stage_output"], speed=1) == 700


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "stage_output or kv_transfer_params"),
        ({"input": "w1"}, "stage_output or kv_transfer_params"),
        ({"stage_output": inline([[1, 2], [3]])}, "ragged"),
        ({"stage_output": inline([True])}, "integers"),
        ({"stage_output": inline([64])}, "0 to 63"),
        ({"stage_output": inline([10**30])}, "0 to 63"),
        ({"stage_output": inline([1] * (MAX_MODEL_LEN + 1))}, "max_model_len"),
        ({"stage_output": inline([1] * (2 * 1024**2 + 1))}, "2,097,152"),
        ({"stage_output": inline([1, 2, 3]), "max_tokens": 2}, "max_tokens"),
        ({"stage_output": inline([1]), "output_mode": "intermediate"}, "last"),
        ({"stage_output": inline([1]), "request_id": "a\r\nSet-Cookie: b"}, "request_id"),
        ({"kv_transfer_params": {"source_host": "127.0.0.1"}}, "source_port"),
    ],
)
def test_a_bad_body_gets_400_with_the_cause(vocoder, body, words):
    assert_refused(vocoder.run(**body), 400, words)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[1]", b"\xff", b"[" * 100_000, b'{"request_id": "\\ud800"}']
)
def test_a_body_that_is_no_json_object_gets_400(vocoder, content):
    assert_refused(vocoder.http.post("/v1/stage/run", content=content), 400, "JSON")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"stage_output": inline([1])}, "speech request"),
        ({"input": PROMPT, "output_mode": "final"}, "no audio"),
        ({"input": PROMPT, "ref_audio": "data:audio/wav;base64,AAAA"}, "cloning"),
        ({"input": PROMPT, "extra_params": {"temperature": "hot"}}, "sampling"),
        ({"input": "w1 " * 300}, "256"),
    ],
)
def test_a_bad_entry_body_gets_400_with_the_cause(thinker, body, words):
    assert_refused(thinker.run(**body), 400, words)


def test_an_oversized_body_is_refused_before_it_is_read(vocoder):
    with socket.create_connection(("127.0.0.1", vocoder.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/stage/run HTTP/1.1\r\nHost: x\r\nContent-Length: 40000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    of_unknown_length = (b" " * 2**20 for _ in range(40))
    assert_refused(vocoder.http.post("/v1/stage/run", content=of_unknown_length), 413, "32 MiB")


def test_the_route_is_in_the_openapi_page(vocoder):
    page = vocoder.get("/openapi.json").json()
    content = page["paths"]["/v1/stage/run"]["post"]["requestBody"]["content"]
    names = [each["$ref"].rpartition("/")[2] for each in content["application/json"]["schema"]["anyOf"]]
    fields = {field for name in names for field in page["components"]["schemas"][name]["properties"]}
    assert {"input", "stage_output", "kv_transfer_params", "output_mode", "speed"} <= fields


@pytest.mark.parametrize(
    ("stage", "path"),
    [
        ("vocoder", "/v1/audio/speech"),
        ("vocoder", "/v1/chat/completions"),
        ("vocoder", "/v1/completions"),
        ("thinker", "/v1/audio/speech/batch"),
    ],
)
def test_a_route_that_the_stage_cannot_serve_says_so(servers, stage, path):
    response = getattr(servers, stage).http.post(path, json={**chat_body(PROMPT), "input": PROMPT})
    assert response.status_code == 400
    assert "/v1/stage/run" in response.json()["error"]["message"]


def test_a_refused_request_leaves_its_handle_usable(thinker, vocoder):
    handle = thinker.handle(PROMPT)
    # A name that is not listed is refused as text, with no look-up and no connection.
    renamed = {**handle, "source_host": "thinker.invalid"}
    assert_refused(vocoder.run(kv_transfer_params=renamed), 403, "--allowed-senders")
    assert_refused(vocoder.run(kv_transfer_params={**handle, "remote_stage_id": 1}), 400, "for stage 2")
    assert_refused(vocoder.run(kv_transfer_params={**handle, "prompt": [[0, 10**9]]}), 400, "max_model_len")
    assert_refused(vocoder.run(kv_transfer_params=handle, speed=5), 400, "speed")
    assert spoken(vocoder, {**handle, "data_size": 1 << 40}) == CODES


def test_a_payload_that_is_too_long_fails_only_its_request(thinker, vocoder):
    assert_refused(vocoder.run(kv_transfer_params=thinker.handle(PROMPT), max_tokens=6), 400, "6 codes")
    assert spoken(vocoder, thinker.handle(PROMPT)) == CODES


def test_a_text_only_chat_leaves_no_payload(thinker, vocoder):
    """Three such payloads fill the pool, so any that were left would push the first one out."""
    first = thinker.handle(PAYLOAD_OF_15_MB)
    for _ in range(4):
        assert thinker.handle(PAYLOAD_OF_15_MB, modalities=["text"]) is None
    assert spoken(vocoder, thinker.handle(PAYLOAD_OF_15_MB)) == spoken(vocoder, first)


def test_a_disconnect_aborts_the_request_and_leaves_no_payload(thinker, vocoder):
    first = thinker.handle(PAYLOAD_OF_15_MB)
    body = chat_body(PAYLOAD_OF_15_MB, stream=True, max_tokens=100, ignore_eos=True)
    for _ in range(4):
        with thinker.http.stream("POST", "/v1/chat/completions", json=body) as response:
            next(response.iter_lines())
    assert spoken(vocoder, thinker.handle(PAYLOAD_OF_15_MB)) == spoken(vocoder, first)
    assert "kv_patches_omni_discarded_payloads_total" in thinker.output()


def test_payloads_that_nobody_fetches_make_way_for_new_ones(thinker, vocoder):
    for _ in range(4):
        thinker.handle(PAYLOAD_OF_15_MB)
    assert len(spoken(vocoder, thinker.handle(PAYLOAD_OF_15_MB))) == 154


def test_a_disconnect_ends_the_wait_for_a_payload(thinker, vocoder):
    unknown = {**thinker.handle(PROMPT), "remote_request_id": "abandoned"}
    body = {"kv_transfer_params": unknown, "request_id": "abandoned"}
    with pytest.raises(httpx.ReadTimeout):
        vocoder.http.post("/v1/stage/run", json=body, timeout=1)
    # This one times out after the first would have.
    assert_refused(vocoder.run(kv_transfer_params=unknown, request_id="awaited"), 504, "no payload")
    timed_out = [line for line in vocoder.output().splitlines() if "timed out waiting for input" in line]
    assert [line for line in timed_out if "awaited" in line]
    assert not [line for line in timed_out if "abandoned" in line]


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


def test_a_killed_thinker_or_a_reused_handle_fails_only_its_own_requests(
    servers, thinker, vocoder, coordinator
):
    """The last test, since it leaves one thinker dead."""
    doomed, used = servers.other_thinker, thinker.handle(PROMPT)
    assert spoken(vocoder, used) == CODES
    lost = [doomed.handle(PROMPT) for _ in range(8)]
    # Frozen first, so that it dies while the vocoder is asking it.
    os.killpg(doomed.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(9) as pool:
        limit = {"timeout": INPUT_WAIT_S + 5}
        failing = [
            pool.submit(vocoder.http.post, "/v1/stage/run", json={"kv_transfer_params": handle}, **limit)
            for handle in (*lost, used)
        ]
        time.sleep(0.5)
        doomed.kill()
        for _ in range(3):
            assert spoken(vocoder, thinker.handle(PROMPT)) == CODES
        assert not any(request.done() for request in failing)
        for request in failing:
            assert_refused(request.result(), 504, "the sender is down, or the handle has expired")
    assert spoken(vocoder, thinker.handle(PROMPT)) == CODES
    for _ in range(2):
        assert codes_in(chat_audio(coordinator.post("/v1/chat/completions", json=chat_body(PROMPT)))) == CODES
