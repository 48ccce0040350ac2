"""Qwen3-TTS's own talker and vocoder, from its shipped deploy config, beside the stock pipeline."""

import io
from types import SimpleNamespace

import pytest

from kv_patches.runtime import OMNI, release
from kv_patches.runtime.build import Build
from tests.e2e.omni_standalone import tiny_qwen
from tests.e2e.omni_standalone.rig import OmniServer, assert_is_sound, shipped
from tests.e2e.server import running

SPEECH = {"model": "model", "input": "w3 w4 w9", "voice": "vivian", "seed": 1}
FRAMES = 10
# The vocoder reads these from its edge, and they change the audio.
DECODING = {"decode_chunk_frames": 4, "decode_left_context_frames": 1}
# Random weights would not end by themselves.
ENDING = {"min_tokens": FRAMES, "logit_bias": {tiny_qwen.END_OF_SPEECH: 100}, "max_tokens": 64}


@pytest.fixture(scope="module")
def servers(supported, tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("tts")
    model = tiny_qwen.write_tts(folder / "Qwen3-TTS-12Hz-tiny-CustomVoice")

    def server(name, stage=None, by_handle=False, **options):
        deploy = shipped("qwen3_tts", device, [by_handle], DECODING, {0: ENDING}, orchestrated=stage is None)
        return OmniServer(model, name, deploy, stage=stage, device=device, **options)

    servers = SimpleNamespace(
        stock=server("stock", patches="0"),
        talker=server("talker", 0),
        vocoder=server("vocoder", 1),
        sender=server("sender", 0, by_handle=True),
        receiver=server("receiver", 1, by_handle=True),
    )
    with running(*vars(servers).values()):
        yield servers


def orchestrated(servers, **options):
    return servers.stock.http.post("/v1/audio/speech", json=SPEECH | options).raise_for_status()


def talk(server, **options):
    return server.run(**SPEECH | options).raise_for_status().json()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input": "w60 " * 40},
        {"voice": "ryan"},
        {"language": "French"},
        {"instructions": "w5 w6"},
        {"seed": 2},
        {"max_new_tokens": FRAMES},
        {"extra_params": {"temperature": 2.0, "top_k": 500}},
        {"speed": 1.5, "response_format": "flac"},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_stages_give_the_orchestrated_audio_inline_and_by_handle(servers, options):
    expected, sent = orchestrated(servers, **options), talk(servers.sender, **options)
    assert_is_sound(expected.content)
    assert (expected.content == orchestrated(servers).content) == (not options)
    for audio in (
        servers.vocoder.run(**talk(servers.talker, **options)),
        servers.receiver.run(kv_transfer_params=sent["kv_transfer_params"]),
        servers.receiver.run(stage_output=sent["stage_output"]),
    ):
        assert audio.raise_for_status().content == expected.content
        assert audio.headers["Content-Type"] == expected.headers["Content-Type"]


def test_an_inline_stage_gives_whole_frames_and_no_handle(servers):
    reply = talk(servers.talker, request_id="entry")
    frames = reply["stage_output"]["codes"]["audio"]
    assert reply == {"request_id": "entry", "stage_output": {"codes": {"audio": frames}}, "finished": True}
    assert [len(frame) for frame in frames] == [16] * FRAMES


def test_max_tokens_cuts_the_speech_short(servers):
    whole, cut = (talk(servers.talker, **limit)["stage_output"]["codes"] for limit in ({}, {"max_tokens": 6}))
    assert cut["audio"] == whole["audio"][:5]


def test_a_list_of_sampling_parameters_sets_the_talkers(servers):
    hot = {"temperature": 2.0, "top_k": 500}
    reply = talk(servers.talker, sampling_params_list=[hot, {"temperature": 0}])
    assert servers.vocoder.run(**reply).content == orchestrated(servers, extra_params=hot).content


def test_a_sample_rate_reaches_the_vocoder_of_a_release_that_resamples(servers):
    import soundfile

    rate = 8000 if release(OMNI, ">=0.29").holds(Build.installed()) else 24000
    reply = talk(servers.talker)
    reply["stage_output"]["options"] = {"sample_rate": 8000}
    audio = soundfile.info(io.BytesIO(servers.vocoder.run(**reply).raise_for_status().content))
    assert (audio.samplerate, audio.duration) == (rate, FRAMES * 0.08)


def test_the_shipped_async_chunk_is_turned_off_with_a_warning(servers):
    assert "async_chunk is set" in servers.talker.output()


@pytest.mark.parametrize("codes", [[[2048] * 16], [[1] * 15], [1]])
def test_codes_that_the_vocoder_cannot_decode_fail_only_their_request(servers, codes):
    assert servers.vocoder.run(stage_output={"codes": {"audio": codes}}).status_code == 400
    assert servers.vocoder.run(**talk(servers.talker)).content == orchestrated(servers).content


@pytest.mark.parametrize(("options", "status"), [({"model": "another"}, 404), ({"voice": "nobody"}, 400)])
def test_an_unknown_model_or_voice_is_refused(servers, options, status):
    assert servers.talker.run(**SPEECH | options).status_code == status


def test_a_stage_without_a_connector_refuses_a_handle(servers):
    response = servers.vocoder.run(**talk(servers.sender))
    assert response.status_code == 400
    assert "only stage_output" in response.json()["error"]


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/chat/completions"])
def test_a_talker_answers_neither_speech_nor_chat_itself(servers, path):
    response = servers.talker.http.post(path, json=SPEECH)
    assert response.status_code == 400
    assert "/v1/stage/run" in response.text
