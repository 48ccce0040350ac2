import itertools

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.runtime import defines
from kv_patches.runtime.build import Build
from kv_patches.transfer.handoff import fields
from kv_patches.verify.harness.handoff.ascend import CLASSES, FOLDER, AscendScheduling

pytestmark = pytest.mark.patch("worker.ascend-parameters")
LAYERWISE = "MooncakeLayerwiseConnector"
PULLING = [
    name
    for name, (file, _) in CLASSES.items()
    if name not in (LAYERWISE, "MooncakePushConnector", "MooncakeD2RHConnectorV1")
    and defines(f"{FOLDER}.{file}").holds(Build.installed())
]
PROMPT = list(range(10))
CALLBACK = {"do_remote_prefill": True, "metaserver": "http://127.0.0.1:1"}


@pytest.fixture(params=list(itertools.product(PULLING, [False, True])), ids=str)
def pair(request):
    name, under_multi = request.param
    return [AscendScheduling(name, role, under_multi=under_multi) for role in ("kv_producer", "kv_consumer")]


@pytest.mark.parametrize("is_stock", [False, True])
def test_a_prompts_own_hand_off_is_loaded(pair, is_stock):
    prefill, decode = pair
    hand_off = {k: v for k, v in prefill.hand_off(PROMPT).items() if not (is_stock and "kv_patches" in k)}
    computed, load, _ = decode.send(PROMPT, hand_off)
    assert (computed, load.num_external_tokens) == (0, 10)


@pytest.mark.parametrize(
    ("prompt", "is_stock", "sampling"),
    [([7] * 10, False, {}), (PROMPT * 2, True, {}), ([0], True, {}), (PROMPT, True, {"prompt_logprobs": 0})],
)
def test_a_hand_off_that_cannot_be_used_is_released(pair, prompt, is_stock, sampling):
    prefill, decode = pair
    hand_off = {k: v for k, v in prefill.hand_off(PROMPT).items() if not (is_stock and "kv_patches" in k)}
    computed, load, _ = decode.send(prompt, hand_off, **sampling)
    assert computed == len(prompt)
    if load:
        assert load.num_external_tokens == 0
    else:  # MooncakePullConnector releases from its scheduler.
        decode.half._recving_thread.add_request.assert_called_once()


def test_a_half_at_the_wrong_server_reaches_no_worker_and_holds_nothing(pair):
    prefill, decode = pair
    assert prefill.send(PROMPT, prefill.hand_off(PROMPT)) == (10, None, None)
    assert decode.send(PROMPT, {"do_remote_decode": True}) == (10, None, None)
    assert decode.is_idle


def test_a_field_of_another_type_reaches_no_worker(pair):
    prefill, decode = pair
    hand_off = prefill.hand_off(PROMPT)
    unread = {"last_token_id", "remote_prefill_cached_tokens"}
    for name in hand_off.keys() - {"do_remote_prefill", "do_remote_decode", *unread}:
        assert decode.send(PROMPT, {**hand_off, name: [[None]]}) == (10, None, None), name
    assert decode.is_idle


def test_a_layerwise_prefill_server_takes_what_its_decode_server_asks_for():
    decode, prefill = AscendScheduling(LAYERWISE, "kv_consumer"), AscendScheduling(LAYERWISE, "kv_producer")
    assert decode.send(PROMPT, dict(CALLBACK))[0] == 0
    decode.half.executor.shutdown()
    asked = decode.half._access_metaserver.call_args.kwargs["message"]
    assert decode.send(PROMPT, dict(asked)) == (10, None, None)
    assert prefill.send(PROMPT, dict(CALLBACK)) == (10, None, None)
    assert prefill.send(PROMPT, {**asked, "remote_cached_tokens": None}) == (10, None, None)
    assert prefill.send(PROMPT, dict(asked))[1].remote_engine_id == asked["remote_engine_id"]


def test_a_layerwise_decode_server_computes_what_it_cannot_ask_for():
    decode = AscendScheduling(LAYERWISE, "kv_consumer")
    assert decode.send(PROMPT, {"do_remote_prefill": True}) == (10, None, None)
    assert decode.send(PROMPT, dict(CALLBACK), prompt_logprobs=0) == (10, None, None)
    assert decode.send(PROMPT, {"do_remote_prefill": True, "do_virtual": True})[1].do_virtual


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("length", [8, 10])
def test_a_prompt_with_the_prefill_legs_token_appended_is_loaded(pair, is_stock, length):
    prefill, decode = pair
    hand_off = {
        k: v for k, v in prefill.hand_off(PROMPT[:length]).items() if not (is_stock and "kv_patches" in k)
    }
    computed, load, _ = decode.send([*PROMPT[:length], 77], hand_off)
    assert (computed, load.num_external_tokens in (length, length + 1)) == (0, True)
    assert len(fields.block_tables(load.local_block_ids)[0]) == -(-length // 4)


def test_a_leg_that_was_aborted_in_the_queue_is_loaded_again_unless_that_released_it(pair):
    prefill, decode = pair
    hand_off = prefill.hand_off(PROMPT)
    first = decode.add_request(
        "first", PROMPT, sampling={"extra_args": {"kv_transfer_params": dict(hand_off)}}
    )
    decode.abort("first")
    is_released = not first.kv_transfer_params["do_remote_prefill"]
    assert decode.send(PROMPT, hand_off)[0] == (10 if is_released else 0)
