import pytest

INLINE = {"stage_output": {"codes": {"audio": [[1, 2], [3, 4]]}}}
HANDLE = {"source_host": "127.0.0.1", "source_port": 25100, "remote_request_id": "a"}

pytestmark = pytest.mark.slow


@pytest.fixture
def bodies(supported):
    from kv_patches.omni.standalone import bodies

    return bodies


def test_options_are_read_as_people_type_them(bodies):
    typed = {"response_format": " WAV", "output_mode": "Intermediate ", "speed": 2, "max_tokens": None}
    body = bodies.DownstreamRequest.model_validate({**INLINE, **typed, "kv_transfer_params": None})
    assert (body.response_format, body.output_mode, body.speed) == ("wav", "intermediate", 2)
    assert body.stage_output.codes == [1, 3, 2, 4]


def test_a_handle_comes_before_the_codes_beside_it_and_loses_its_other_keys(bodies):
    body = {"stage_output": {}, "kv_transfer_params": {**HANDLE, "data_size": 1 << 40, "is_fast_path": True}}
    assert bodies.DownstreamRequest.model_validate(body).kv_transfer_params.as_sent() == HANDLE


@pytest.mark.parametrize(
    "option",
    [
        {"speed": 0.2},
        {"speed": 4.1},
        {"speed": True},
        {"response_format": "aac"},
        {"output_mode": "middle"},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"max_tokens": 2**64},
        {"request_id": ""},
        {"request_id": "a\n"},
        {"request_id": "é"},
        {"request_id": 7},
        {"stream": True},
        {"stream_format": "sse"},
        {"ref_audio": "data:audio/wav;base64,AAAA"},
        {"references": [{"audio_path": "data:audio/wav;base64,AAAA"}]},
        {"speaker_embedding": [0.5]},
        {"task_type": "Base"},
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(bodies, option):
    for model, body in ((bodies.DownstreamRequest, INLINE), (bodies.EntryRequest, {"input": "hello"})):
        model.model_validate(dict(body))
        with pytest.raises(ValueError, match="|".join([*option, "cloning"])):
            model.model_validate({**body, **option})


@pytest.mark.parametrize(
    "change",
    [
        {"source_host": "127.0.0.1:1;127.0.0.2"},
        {"source_host": "127.0.0.1\n"},
        {"source_host": 2130706433},
        {"source_port": 0},
        {"source_port": 65536},
        {"source_port": True},
        {"remote_request_id": ""},
        {"prompt": []},
        {"prompt": [[-1, 1]]},
        {"additional_information": {"speaker": ["a" * 70_000]}},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_damaged_handle_is_refused(bodies, change):
    with pytest.raises(ValueError, match="kv_transfer_params"):
        bodies.DownstreamRequest.model_validate({"kv_transfer_params": {**HANDLE, **change}})


@pytest.mark.parametrize("reference", [{"codes.ref": [[1, 2]]}, {"meta": {"left_context_size": 3}}])
def test_an_in_context_voice_is_refused(bodies, reference):
    with pytest.raises(ValueError, match="in-context"):
        bodies.StageOutput.model_validate({"codes.audio": [1], **reference})
