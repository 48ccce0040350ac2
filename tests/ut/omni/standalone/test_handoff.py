"""Handles and codes for the real Qwen3 stages, against vllm-omni's own input processors."""

import asyncio
import dataclasses
import json
from types import SimpleNamespace

import pytest

from kv_patches.omni.standalone import codes

pytestmark = pytest.mark.slow

MOONCAKE = {"name": "MooncakeTransferEngineConnector", "extra": {"host": "127.0.0.1"}}
ADDRESS = {"source_host": "127.0.0.1", "source_port": 25100, "remote_request_id": "chat-1"}
START, SYSTEM, USER, ASSISTANT = 151644, 8948, 872, 77091
CHAT = [START, SYSTEM, 1, 2, 3, START, USER, *range(10, 5010), START, ASSISTANT, 198]


@pytest.fixture
def standalone(configure):
    from kv_patches.omni.standalone.engine import standalone_of

    def standalone(pipeline, stage_id, **settings):
        edge = MOONCAKE | {"extra": MOONCAKE["extra"] | settings}
        later = range(1, 2 if pipeline == "qwen3_tts" else 3)
        stages = [{"stage_id": n, "input_connectors": {f"from_stage_{n - 1}": edge}} for n in later]
        deploy = {"pipeline": pipeline, "async_chunk": False, "stages": [{"stage_id": 0}, *stages]}
        return standalone_of(configure(deploy, "--standalone", "--stage-id", stage_id))

    return standalone


def finished(prompt, generated, produced=None):
    from vllm import RequestOutput
    from vllm_omni.outputs.mm_outputs import MultimodalCompletionOutput, MultimodalPayload

    completion = MultimodalCompletionOutput(
        MultimodalPayload.from_dict(produced),
        index=0,
        text="",
        # As at the end of a stream.
        token_ids=generated[-1:],
        cumulative_logprob=None,
        logprobs=None,
    )
    completion.cumulative_token_ids = generated
    return RequestOutput("chat-1", None, prompt, None, [completion], True, kv_transfer_params=dict(ADDRESS))


def handler_of(standalone, worker_type="generation"):
    from kv_patches.omni.standalone.run import RunHandler

    model = SimpleNamespace(
        worker_type=worker_type, max_model_len=32768, skip_tokenizer_init=True, get_vocab_size=lambda: 3072
    )
    config = SimpleNamespace(scheduler_config=SimpleNamespace(async_scheduling=False))
    return RunHandler(standalone, SimpleNamespace(model_config=model, vllm_config=config), None)


def inline(flat):
    from kv_patches.omni.standalone.bodies import StageOutput

    return StageOutput.model_validate({"codes.audio": flat})


def received(standalone, handle):
    """The prompt that the next server makes of the handle, once that has been through JSON."""
    from kv_patches.omni.standalone.bodies import Handle

    sent = json.dumps(handle.as_sent())
    assert len(sent) < 300
    return asyncio.run(handler_of(standalone)._by_handle(Handle.model_validate_json(sent), 32767))


@pytest.mark.parametrize("voice", [{}, {"speaker": ["ethan"], "language": ["Français"]}])
def test_the_qwen3_omni_talker_gets_its_placeholder_speaker_and_language(standalone, voice):
    from vllm_omni.model_executor.stage_input_processors.qwen3_omni import thinker2talker_token_only

    from kv_patches.omni.standalone import handoff

    prompt, output = {"additional_information": voice}, finished(CHAT, [7, 8, 9])
    [orchestrated] = thinker2talker_token_only([output], prompt)
    handle = handoff.handle(standalone("qwen3_omni_moe", 0).stage, prompt, output)
    given = received(standalone("qwen3_omni_moe", 1), handle)
    # The user's turn, and 9 for the assistant's.
    assert given["prompt_token_ids"] == orchestrated["prompt_token_ids"] == [0] * (5002 + 9)
    assert given["additional_information"] == (orchestrated["additional_information"] or {}) == voice


@pytest.mark.parametrize(
    "damage",
    [{"hidden_states.layer_x": 1}, {"meta": 5, "meta.x": 1}, {"a": 2**70}, {"meta": "x"}, {"codes": [1]}],
)
def test_a_handle_that_the_worker_could_not_decode_or_merge_is_refused(standalone, damage):
    from kv_patches.omni.standalone.bodies import Handle, StageError

    with pytest.raises(StageError, match="damaged"):
        received(standalone("qwen3_tts", 1), Handle(**ADDRESS, additional_information=damage))


def test_the_qwen3_omni_talker_refuses_inline_codes(standalone):
    from kv_patches.omni.standalone.bodies import StageError

    with pytest.raises(StageError, match="hidden states"):
        handler_of(standalone("qwen3_omni_moe", 1))._inline(inline([1, 2]), 100)


@pytest.mark.parametrize(("pipeline", "stage_id"), [("aura_omni", 2), ("minicpmo_4_5", 1)])
def test_the_other_talkers_that_follow_a_stage_take_no_inline_codes(supported, pipeline, stage_id):
    from vllm_omni.config.pipeline_registry import OMNI_PIPELINES

    from kv_patches.omni.standalone import models

    whole = OMNI_PIPELINES[pipeline]
    stage = whole.stages[stage_id]
    named = SimpleNamespace(model_arch=stage.model_arch or whole.model_arch, model_stage=stage.model_stage)
    assert not models.input_of(named).takes_codes


def test_a_qwen3_vocoder_refuses_a_code_outside_its_codebook(standalone):
    from kv_patches.omni.standalone.bodies import StageError

    handler = handler_of(standalone("qwen3_tts", 1))
    assert handler._inline(inline([2047]), 100)["prompt_token_ids"] == [2047]
    with pytest.raises(StageError, match="0 to 2047"):
        handler._inline(inline([2048]), 100)


def test_the_qwen3_omni_vocoder_refuses_a_partial_frame(standalone):
    """Two of them in one batch make its forward pass raise."""
    from kv_patches.omni.standalone.bodies import StageError

    handler = handler_of(standalone("qwen3_omni_moe", 2))
    assert handler._inline(inline([1] * 32), 100)["prompt_token_ids"] == [1] * 32
    with pytest.raises(StageError, match="frames of 16"):
        handler._inline(inline([1] * 24), 100)


def test_an_autoregressive_stage_with_no_tokenizer_refuses_a_code_beyond_its_embeddings(standalone):
    from kv_patches.omni.standalone.bodies import StageError

    with pytest.raises(StageError, match="0 to 3071"):
        handler_of(standalone("qwen3_tts", 1), "ar")._inline(inline([3072]), 100)


@pytest.mark.parametrize(
    ("pipeline", "stage_id", "stop"), [("qwen3_tts", 0, 2150), ("qwen3_omni_moe", 1, 2150)]
)
def test_inline_codes_are_those_that_the_talkers_connector_would_carry(standalone, pipeline, stage_id, stop):
    import pkgutil

    import torch

    from kv_patches.omni.standalone import handoff

    stage, generated = standalone(pipeline, stage_id).stage, [5, 6, 7, stop]
    raw = torch.tensor([[0, 0, 0]] * 4 + [[5, 15, 25], [6, 16, 26], [7, 17, 27], [stop, 0, 0]])
    frames = handoff.frames(stage, finished([0] * 4, generated, {"codes": {"audio": raw}}), False)
    payload = pkgutil.resolve_name(stage.config.custom_process_next_stage_input_func)(
        None, {"codes.audio": raw}, SimpleNamespace(output_token_ids=generated)
    )
    assert frames == [[5, 15, 25], [6, 16, 26], [7, 17, 27]]
    assert codes.flatten(frames) == torch.as_tensor(payload["codes"]["audio"]).tolist()


def test_a_transform_reads_the_settings_of_its_edge(standalone):
    from kv_patches.omni.standalone import handoff

    transform = "vllm_omni.model_executor.stage_input_processors.audex.thinker2code2wav_full_payload"
    stage = standalone("qwen3_tts", 0, codec_token_offset=100, codec_vocab_size=10).stage
    config = dataclasses.replace(stage.config, custom_process_next_stage_input_func=transform)
    output = finished([0], [99, 103, 109, 110])
    assert handoff.frames(dataclasses.replace(stage, config=config), output, False) == [[3], [9]]


def test_a_vocoder_whose_codebook_is_not_known_takes_only_the_previous_stages_codes(standalone, monkeypatch):
    import torch

    from kv_patches.omni.standalone import models
    from kv_patches.omni.standalone.bodies import PassedOn, StageError, StageOutput
    from kv_patches.omni.standalone.engine import Run

    monkeypatch.setattr(models, "_INPUTS", {})
    output = finished([0], [5, 6, 2150], {"codes": {"audio": torch.tensor([[5, 15], [6, 16]])}})
    reply = asyncio.run(handler_of(standalone("qwen3_tts", 0))._reply(Run(True), output, PassedOn(), "a"))
    made = StageOutput.model_validate(json.loads(reply.body)["stage_output"])
    vocoder = handler_of(standalone("qwen3_tts", 1))
    assert vocoder._inline(made, 100)["prompt_token_ids"] == [5, 6, 15, 16]
    made.codes[0] = 4000
    with pytest.raises(StageError, match="set codebook_size"):
        vocoder._inline(made, 100)

    told = handler_of(standalone("qwen3_tts", 1, codebook_size=1024))
    assert told._inline(inline([1023]), 100)["prompt_token_ids"] == [1023]
    with pytest.raises(StageError, match="0 to 1023"):
        told._inline(made, 100)
