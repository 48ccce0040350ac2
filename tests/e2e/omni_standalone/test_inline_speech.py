"""A talker and a vocoder whose deploy config has only shared memory."""

import io
from types import SimpleNamespace

import pytest

from kv_patches.runtime import OMNI, release
from kv_patches.runtime.build import Build
from tests.e2e.omni_standalone.rig import OmniServer, codes_in
from tests.e2e.server import running

SPEECH = {"model": "model", "input": "w3 w4 w9", "voice": "any"}


@pytest.fixture(scope="module")
def servers(folder, device):
    def server(name, *flags, **options):
        return OmniServer(folder, name, "toy_speech", *flags, by_handle=False, device=device, **options)

    servers = SimpleNamespace(
        stock=server("stock", patches="0"),
        talker=server("talker", "--async-chunk", stage=0),
        vocoder=server("vocoder", stage=1),
    )
    with running(*vars(servers).values()):
        yield servers


@pytest.mark.parametrize("options", [{}, {"input": "w60"}, {"speed": 1.5, "response_format": "flac"}])
def test_inline_speech_gives_the_orchestrated_audio(servers, options):
    body = {**SPEECH, **options}
    expected = servers.stock.http.post("/v1/audio/speech", json=body).raise_for_status()
    audio = servers.vocoder.run(**servers.talker.run(**body).raise_for_status().json()).raise_for_status()
    assert audio.content == expected.content
    assert audio.headers["Content-Type"] == expected.headers["Content-Type"]


def test_the_entry_stage_runs_postprocess_and_gives_codes_but_no_handle(servers):
    reply = servers.talker.run(**SPEECH, request_id="entry").json()
    frames = [[10, 1], [11, 2], [12, 3], [13, 4]]
    assert reply == {"request_id": "entry", "stage_output": {"codes": {"audio": frames}}, "finished": True}
    assert codes_in(servers.vocoder.run(**reply).content) == [10, 11, 12, 13, 1, 2, 3, 4]


def test_a_sample_rate_reaches_the_vocoder_of_a_release_that_resamples(servers):
    import soundfile

    rate = 8000 if release(OMNI, ">=0.29").holds(Build.installed()) else 16000
    reply = servers.talker.run(**SPEECH).json()
    reply["stage_output"]["options"] = {"sample_rate": 8000}
    audio = soundfile.info(io.BytesIO(servers.vocoder.run(**reply).raise_for_status().content))
    assert (audio.samplerate, audio.duration) == (rate, 800 / 16000)


def test_max_tokens_is_honoured(servers):
    assert len(servers.talker.run(**SPEECH, max_tokens=21).json()["stage_output"]["codes"]["audio"]) == 20


def test_async_chunk_is_turned_off_with_a_warning(servers):
    assert "async_chunk is set" in servers.talker.output()
    assert "async_chunk is set" not in servers.vocoder.output()


def test_an_unknown_model_is_refused(servers):
    assert servers.talker.run(input="w1", model="another").status_code == 404


def test_a_stage_without_a_connector_refuses_a_handle(servers):
    handle = {"source_host": "127.0.0.1", "source_port": servers.talker.port, "remote_request_id": "a"}
    response = servers.vocoder.run(kv_transfer_params=handle)
    assert response.status_code == 400
    assert "only stage_output" in response.json()["error"]


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/chat/completions"])
def test_a_talker_answers_neither_speech_nor_chat_itself(servers, path):
    response = servers.talker.http.post(path, json=SPEECH)
    assert response.status_code == 400
    assert "/v1/stage/run" in response.text
