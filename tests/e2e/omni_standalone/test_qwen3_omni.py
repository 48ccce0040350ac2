"""Qwen3-Omni's own thinker, talker and vocoder, from its shipped deploy config, beside the stock pipeline.

The talker needs hidden states, so the first edge is always by handle. The second is tried both ways.
"""

import base64
import io
import json
from types import SimpleNamespace

import pytest

from kv_patches.omni.standalone import signatures
from tests.e2e.omni_standalone import tiny_qwen
from tests.e2e.omni_standalone.rig import OmniServer, assert_is_sound, chat_audio, shipped
from tests.e2e.server import running

PROMPT, END = "w3 w4 w9", tiny_qwen.END_OF_SPEECH
# Random weights would not end by themselves.
SAMPLING = {
    0: {"max_tokens": 6},
    1: {"seed": 1, "min_tokens": 10, "logit_bias": {END: 100}, "max_tokens": 64},
}
THINKER = {"temperature": 0.8, "seed": 5, "max_tokens": 4}
TALKER = {
    "temperature": 0.9,
    "top_k": 50,
    "repetition_penalty": 1.05,
    "seed": 7,
    "max_tokens": 8,
    "detokenize": False,
    "stop_token_ids": [END],
}


@pytest.fixture(scope="module")
def servers(supported, tmp_path_factory, device):
    model = tiny_qwen.write_omni(tmp_path_factory.mktemp("omni") / "Qwen3-Omni-tiny")

    def server(name, stage=None, by_handle=(True, True), **options):
        deploy = shipped("qwen3_omni_moe", device, by_handle, {}, SAMPLING, orchestrated=stage is None)
        return OmniServer(model, name, deploy, stage=stage, device=device, **options)

    servers = SimpleNamespace(
        # Its middle stage cannot send over Mooncake.
        stock=server("stock", by_handle=(False, False), patches="0"),
        thinker=server("thinker", 0),
        # Spawned, its engine has only its config to tell it that it is standalone.
        talker=server("talker", 1, spawn=True),
        vocoder=server("vocoder", 2),
        inline_talker=server("inline_talker", 1, (True, False)),
        inline_vocoder=server("inline_vocoder", 2, (True, False)),
    )
    with running(*vars(servers).values()):
        yield servers


def talk(talker, handle, **options):
    return talker.run(kv_transfer_params=handle, output_mode="intermediate", **options)


def speak(talker, vocoder, handle, **options):
    return vocoder.run(**talk(talker, handle, **options).raise_for_status().json()).raise_for_status().content


def with_image():
    from PIL import Image

    Image.radial_gradient("L").convert("RGB").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    return {"messages": [{"role": "user", "content": content}]}


TURNS = {"system": "w1 w2", "assistant": "w5", "user": PROMPT}
CHATS = {
    "plain": dict,
    "speaker": lambda: {"speaker": "ethan"},
    "long": lambda: {"messages": [{"role": "user", "content": "w7 w8 " * 100}]},
    "turns": lambda: {"messages": [{"role": role, "content": text} for role, text in TURNS.items()]},
    "image": with_image,
    "two tokens": lambda: {"max_tokens": 2},
    "the thinker's sampling": lambda: THINKER,
    "a list for one stage": lambda: {"sampling_params_list": [THINKER]},
    "a list for two": lambda: {"sampling_params_list": [THINKER, TALKER]},
    "a list for three": lambda: {"sampling_params_list": [THINKER, TALKER | {"seed": 8}, {"temperature": 0}]},
}


@pytest.fixture(scope="module")
def plain_audio(servers):
    return chat_audio(servers.stock.chat(PROMPT))


@pytest.mark.parametrize("name", CHATS)
def test_the_stages_give_the_orchestrated_text_and_audio_inline_and_by_handle(servers, plain_audio, name):
    options = CHATS[name]()
    expected = servers.stock.chat(PROMPT, **options)
    assert_is_sound(audio := chat_audio(expected))
    assert (audio == plain_audio) == (not options)
    for later in ((servers.talker, servers.vocoder), (servers.inline_talker, servers.inline_vocoder)):
        reply = servers.thinker.chat(PROMPT, **options).raise_for_status().json()
        assert (
            reply["choices"][0]["message"]["content"] == expected.json()["choices"][0]["message"]["content"]
        )
        assert speak(*later, reply["kv_transfer_params"]) == audio


def test_a_streamed_chats_handle_carries_the_talkers_sampling(servers):
    options = {"sampling_params_list": [THINKER, TALKER]}
    events = servers.thinker.chat(PROMPT, stream=True, **options).text.split("\n\n")
    [handle] = [json.loads(event[6:])["kv_transfer_params"] for event in events if "source_port" in event]
    assert speak(servers.talker, servers.vocoder, handle) == chat_audio(servers.stock.chat(PROMPT, **options))


def test_a_stages_own_body_overrides_the_sampling_in_its_handle(servers):
    handle = servers.thinker.handle(PROMPT, sampling_params_list=[THINKER, {"seed": 99}])
    audio = speak(servers.talker, servers.vocoder, handle, sampling_params_list=[None, TALKER])
    assert audio == chat_audio(servers.stock.chat(PROMPT, sampling_params_list=[THINKER, TALKER]))


def test_sampling_that_the_talker_cannot_run_is_refused_and_leaves_the_handle_usable(servers):
    handle = servers.thinker.handle(PROMPT)
    for sampling in (
        {"temperature": -1},
        {"top_p": "high"},
        {"n": 2},
        {"seed": 2**70},
        {"min_tokens": 20, "max_tokens": 2},
        {"min_tokens": 2, "stop_token_ids": [3072]},
        {"logit_bias": {3072: 1}},
        {"allowed_token_ids": [-1]},
        {"extra_args": {"kv_transfer_params": {}}},
    ):
        assert talk(servers.talker, handle, sampling_params_list=[None, sampling]).status_code == 400, (
            sampling
        )
    assert talk(servers.talker, handle).status_code == 200


@pytest.mark.parametrize("listed", [[{}] * 4, [{}, {"top_p": "high"}], "hot"], ids=str)
def test_a_chat_with_a_bad_list_is_refused_before_the_thinker_runs(servers, listed):
    response = servers.thinker.chat(PROMPT, sampling_params_list=listed)
    assert response.status_code == 400
    assert "sampling_params_list" in response.json()["error"]["message"]


def test_a_talker_with_no_penalty_sends_its_codes_too(servers):
    """The stock pipeline waits for that payload in vain, so the inline stages give the expected audio."""
    options = {"sampling_params_list": [None, TALKER | {"repetition_penalty": 1}]}
    inline = speak(servers.inline_talker, servers.inline_vocoder, servers.thinker.handle(PROMPT, **options))
    assert_is_sound(inline)
    assert speak(servers.talker, servers.vocoder, servers.thinker.handle(PROMPT, **options)) == inline


@pytest.mark.parametrize(
    ("text", "options"),
    [(PROMPT, {"max_tokens": 1}), ("<|im_start|>w5", {}), (PROMPT, {"add_generation_prompt": False})],
    ids=["an answer of one token", "a turn with no role", "no turn of the assistant"],
)
def test_a_chat_on_which_the_talker_would_raise_gets_no_handle(servers, text, options):
    response = servers.thinker.chat(text, **options)
    assert response.status_code == 400
    assert "the talker" in response.json()["error"]["message"]
    assert servers.thinker.chat(text, modalities=["text"], **options).status_code == 200


def test_a_talker_gives_codes_beside_its_handle(servers):
    reply = talk(servers.talker, servers.thinker.handle(PROMPT)).json()
    inline = servers.vocoder.run(stage_output=reply["stage_output"]).raise_for_status().content
    assert inline == servers.vocoder.run(kv_transfer_params=reply["kv_transfer_params"]).content


def test_a_body_for_another_stage_is_refused(servers):
    handle = servers.thinker.handle(PROMPT)
    for response, words in (
        (servers.thinker.run(input=PROMPT), "/v1/chat/completions"),
        (servers.talker.run(kv_transfer_params=handle), "intermediate"),
        (servers.talker.run(stage_output={"codes": {"audio": [5]}}, output_mode="intermediate"), "hidden"),
        (servers.vocoder.run(kv_transfer_params=handle), "for stage 1"),
    ):
        assert response.status_code == 400
        assert words in response.json()["error"]


def test_a_talker_fails_a_reused_handle_and_goes_on(servers):
    handle = servers.thinker.handle(PROMPT)
    first = talk(servers.talker, handle).json()
    assert talk(servers.talker, handle).status_code == 504
    assert (
        talk(servers.talker, servers.thinker.handle(PROMPT)).json()["stage_output"] == first["stage_output"]
    )


def test_a_talker_never_runs_a_prompt_that_is_longer_than_its_payload(servers):
    """It would read past the thinker's hidden states, which ends its engine."""
    longer = {"prompt": [[0, 100]], "additional_information": {}}
    # Anyone can make a checksum, so only the payload's secret can refuse this one.
    wrong = signatures.sign("a guess", signatures.digest(longer))
    response = talk(servers.talker, {**servers.thinker.handle(PROMPT), **longer, "signature": wrong})
    assert response.status_code == 400
    assert "damaged" in response.json()["error"]
    assert talk(servers.talker, servers.thinker.handle(PROMPT)).json()["finished"]
