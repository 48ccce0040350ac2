"""A decode leg whose media are stand-ins, through real NIXL and Mooncake pairs."""

import functools
import itertools

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.multimodal.inputs import MultiModalFeatureSpec

from kv_patches.verify.harness.engine import Setup, changed
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import TO_PREFILL, RoutedNixl
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.stand_ins import EMBEDDINGS, FILLER, PIXELS, SHAPE, TOKEN_IDS, features

pytestmark = pytest.mark.patch("worker.stand-in-media")
# With async scheduling, some releases refuse the reset of the cache with which these tests preempt.
SETUP = Setup(pool=24, prefix_caching=True, encoder_cache=16, async_scheduling=False)
STOCK_PREFILL = "kv_producer"
each_connector = pytest.mark.parametrize("kind", [RoutedNixl, RoutedMooncake])


def picture(content, offset=5):
    """Its last image position is in the prompt's last, partial block."""
    return job("a", 14, 6).with_images(Image(offset, 8, content))


def send(pair, asked, form, to_prefill=PIXELS, seen=None, **body):
    """The decode leg of `asked`. The prefill server is sent `seen`, if a faulty router mixes two up."""
    seen = seen or asked
    first = {"prompt": seen.prompt, "max_tokens": 1}
    prefill = functools.partial(pair.post, pair.prefill, first, mm_features=features(seen.images, to_prefill))
    if isinstance(pair, RoutedMooncake):
        sending, params = pair.legs()
        prefill(sending)
    else:
        params = pair.finish(prefill(TO_PREFILL)).hand_off
    body = {"prompt": asked.prompt, "max_tokens": asked.max_tokens, **body}
    return pair.post(pair.decode, body, params, mm_features=features(asked.images, form) or None)


def outcomes(pair, call, asked):
    """Of each sample: "right", "wrong" or the reason for its error."""
    [stream] = pair.finish(call).streams
    assert call.done and pair.taken_blocks() == (0, 0)
    return [
        (ending.stop_reason or "error")
        if ending.finish_reason == "error"
        else "right"
        if stream.tokens[index] == asked.alone()
        else "wrong"
        for index, ending in sorted(stream.endings.items())
    ]


def preempt(pair, call):
    """After its first token, and so that the prefix cache has nothing of it."""
    pair.run(lambda: call.requests[0].num_output_tokens)
    assert pair.decode.core.reset_prefix_cache(reset_running_requests=True)


@each_connector
@pytest.mark.parametrize("stock", ["", STOCK_PREFILL])
def test_each_image_is_loaded_and_gets_its_own_answer_though_the_stand_ins_are_alike(kind, stock):
    contents = itertools.count()
    with kind(SETUP, stock) as pair, pair.counting_prefill() as computed:
        for form, to_prefill, _ in itertools.product((FILLER, TOKEN_IDS), (PIXELS, EMBEDDINGS), range(2)):
            asked = picture(next(contents))
            assert outcomes(pair, send(pair, asked, form, to_prefill), asked) == ["right"], (form, to_prefill)
    assert set(computed) == {1}


@each_connector
@pytest.mark.parametrize("stock", ["", STOCK_PREFILL])
def test_a_request_that_has_lost_its_kv_fails_and_says_why(kind, stock):
    with kind(SETUP, stock) as pair:
        for content, form in enumerate((FILLER, TOKEN_IDS)):
            preempt(pair, call := send(pair, picture(content), form))
            [why] = outcomes(pair, call, picture(content))
            assert "stand-in" in why, form


@each_connector
@pytest.mark.parametrize("form", [PIXELS, EMBEDDINGS])
def test_media_that_both_servers_were_given_are_computed_again_after_a_preemption(kind, form):
    with kind(SETUP) as pair:
        preempt(pair, call := send(pair, picture(1), form, to_prefill=form))
        assert outcomes(pair, call, picture(1)) == ["right"]


@each_connector
def test_two_real_images_are_still_compared(kind):
    with kind(SETUP) as pair:
        call = send(pair, picture(1), PIXELS, seen=picture(2))
        assert outcomes(pair, call, picture(1)) == ["right" if kind is RoutedNixl else "error"]


@each_connector
def test_a_refused_hand_off_is_not_made_up_for_with_the_stand_in(kind):
    with kind(SETUP) as pair:
        assert pair.route({"prompt": [1] * 5}).outcome == "right"  # An idle engine makes no handshake.
        for form in (FILLER, TOKEN_IDS):
            [outcome] = outcomes(pair, send(pair, picture(1), form, seen=picture(1, offset=2)), picture(1))
            assert outcome not in ("right", "wrong")
            [why] = outcomes(pair, send(pair, picture(2), form, prompt_logprobs=0), picture(2))
            assert "stand-in" in why


@each_connector
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_every_sample_is_answered_from_the_loaded_image(kind, prefix_caching):
    with kind(changed(SETUP, prefix_caching=prefix_caching, async_scheduling=True)) as pair:
        for content, form in enumerate((FILLER, TOKEN_IDS)):
            call = send(pair, picture(content), form, n=3)
            assert outcomes(pair, call, picture(content)) == ["right"] * 3


def test_a_prompt_that_ends_in_its_stand_in_fails_since_the_last_token_is_always_computed():
    with RoutedNixl(SETUP) as pair:
        [why] = outcomes(pair, send(pair, picture(1, offset=6), FILLER), picture(1, offset=6))
        assert "stand-in" in why


def test_the_prefix_cache_has_a_stand_ins_kv_only_for_the_same_image():
    with RoutedNixl(SETUP) as pair:
        for content, hit in ((1, 0), (2, 4), (1, 12)):
            call = send(pair, picture(content), FILLER)
            manager = pair.decode.scheduler.kv_cache_manager
            assert manager.get_computed_blocks(call.requests[0])[1] == hit
            assert outcomes(pair, call, picture(content)) == ["right"]

        # With no hand-off, these embeddings are what the client means.
        filler = picture(-1)
        body = {"prompt": filler.prompt, "max_tokens": filler.max_tokens}
        call = pair.post(pair.decode, body, mm_features=features(filler.images, FILLER))
        assert outcomes(pair, call, filler) == ["right"]


def test_placeholder_tokens_that_the_prefill_server_had_as_text_are_computed():
    text = changed(picture(1), images=())
    with RoutedNixl(SETUP) as pair:
        preempt(pair, call := send(pair, text, PIXELS))
        assert outcomes(pair, call, text) == ["right"]


@pytest.mark.skipif(
    not hasattr(MultiModalFeatureSpec, "is_metadata_only"), reason="a shape is sent from 0.35"
)
@each_connector
def test_a_leg_with_only_the_shape_is_loaded_and_never_computed(kind):
    with kind(SETUP) as pair:
        assert outcomes(pair, send(pair, picture(1), SHAPE), picture(1)) == ["right"]
        preempt(pair, call := send(pair, picture(2), SHAPE))
        [why] = outcomes(pair, call, picture(2))
        assert "stand-in" in why
