"""What a stage makes of each body. None may end it."""

import io
import socket

import pytest

from tests.e2e.omni_standalone.rig import (
    MAX_MODEL_LEN,
    chat_body,
    codes_in,
)
from tests.e2e.omni_standalone.two_thinkers.calls import PROMPT, assert_refused, inline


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


def test_codes_on_which_the_model_raises_fail_their_request_and_not_the_stage(vocoder):
    assert_refused(vocoder.run(stage_output=inline([61, 1, 61])), 500, "could not decode")
    assert codes_in(vocoder.run(stage_output=inline([61, 1])).content) == [61, 1]
