"""What tells one prompt's KV from another's."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("vllm.utils.hashing")

import torch
from vllm.config.multimodal import MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kv_patches.transfer.handoff import fingerprint, prompts
from kv_patches.transfer.handoff.fingerprint import Prompt
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.stand_ins import EMBEDDINGS, FILLER, PIXELS, features

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=4)


def fits(theirs, ours, loaded=None):
    offer = json.loads(json.dumps(fingerprint.offered(theirs, len(theirs.tokens))))
    return not fingerprint.mismatch(offer, fingerprint.needed(ours, loaded or len(ours.tokens)))


def read(hashing="alike", **arguments):
    return prompts.prompt_of(engine.make_request(engine.Setup(), "a", [7] * 10, 1, **arguments), hashing)


def image(name, offset=2):
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 4))]}


@given(TOKENS, TOKENS)
def test_kv_fits_the_same_tokens_and_one_more(theirs, ours):
    assert fits(Prompt(theirs), Prompt(ours)) == (theirs in (ours, ours[:-1]))


def test_a_mamba_state_fits_only_at_the_length_that_is_loaded():
    whole = Prompt([1, 2, 3])
    assert [fits(Prompt([1, 2, 3][:length]), whole, loaded=2) for length in (1, 2, 3)] == [False, True, False]


def test_an_adapter_is_known_by_its_name_since_each_server_numbers_its_own():
    sql, renumbered, chat = (
        read(lora_request=LoRARequest(name, number, "/adapter"))
        for name, number in (("sql", 1), ("sql", 2), ("chat", 1))
    )
    assert [fits(sql, each) for each in (renumbered, chat, read())] == [True, False, False]


def test_a_cache_salt_changes_no_kv():
    assert fits(read(cache_salt="a"), read(cache_salt="b"))


def test_the_same_tokens_with_another_image_do_not_fit():
    cat = read(**image("cat"))
    assert fits(cat, read(**image("cat")))
    assert not any(fits(other, cat) for other in (read(**image("dog")), read(**image("cat", 3)), read()))


def test_images_are_not_compared_where_their_hashes_say_nothing():
    cat = read(**image("cat"))
    assert all(fits(cat, each) for each in (read("other", **image("1")), read("", **image("1")), read()))


def sent(first_form, second_content=2):
    """A prompt with two images, of which the second is the image itself."""
    return read(
        mm_features=features([Image(0, 4, 1)], first_form) + features([Image(5, 4, second_content)], PIXELS)
    )


def test_a_real_image_beside_a_stand_in_is_still_compared():
    assert fits(sent(PIXELS), sent(FILLER)) and fits(sent(EMBEDDINGS), sent(PIXELS))
    assert not fits(sent(PIXELS), sent(FILLER, second_content=3))


def test_a_peer_that_lists_no_media_compares_real_images_and_takes_stand_ins():
    def unlisted(whole):
        return {key: text for key, text in whole.items() if key.isdecimal()}

    offer = fingerprint.offered(sent(PIXELS), 10)
    for ours, is_fitting in ((sent(PIXELS), True), (sent(FILLER), True), (sent(PIXELS, 3), False)):
        need = fingerprint.needed(ours, 10)
        assert (not fingerprint.mismatch(unlisted(offer), need)) == is_fitting
        assert (not fingerprint.mismatch(offer, unlisted(need))) == is_fitting


@given(st.dictionaries(st.sampled_from(["media", "@0", "@x", "@"]), st.text("01.", max_size=6)))
def test_a_forged_list_of_media_raises_nothing(forged):
    ours = sent(FILLER)
    reason = fingerprint.mismatch(fingerprint.offered(ours, 10) | forged, fingerprint.needed(ours, 10))
    assert reason in (None, "the KV is for other multimodal inputs")


def test_a_server_that_numbers_its_images_says_so():
    def hashing(prefix_caching, **settings):
        config = engine.make_config(engine.Setup(prefix_caching=prefix_caching))
        config.model_config = engine.changed(
            config.model_config, multimodal_config=MultiModalConfig(**settings)
        )
        return prompts.media_hashing(config)

    assert hashing(False, mm_processor_cache_gb=0) == ""
    assert (
        ""
        != hashing(True, mm_processor_cache_gb=0)
        == hashing(False)
        != hashing(True, media_io_kwargs={"a": {}})
    )


@pytest.mark.parametrize(
    ("change", "is_compared"),
    [
        ({}, False),
        ({"enable_mm_embeds": False}, True),
        ({"mm_processor_cache_type": "lru"}, True),
        ({"mm_processor_cache_gb": 0}, True),
    ],
    ids=str,
)
def test_media_go_uncompared_only_where_shared_memory_may_hide_embeddings(change, is_compared):
    config = engine.make_config(engine.Setup(prefix_caching=True))
    settings = MultiModalConfig(**{"enable_mm_embeds": True, "mm_processor_cache_type": "shm", **change})
    config.model_config = engine.changed(config.model_config, multimodal_config=settings)
    assert bool(prompts.media_hashing(config)) == is_compared


def test_the_same_tokens_with_other_embeddings_do_not_fit():
    ones, again, twos = (read(prompt_embeds=torch.full((10, 8), x, dtype=torch.bfloat16)) for x in (1, 1, 2))
    assert (fits(ones, again), fits(ones, twos)) == (True, False)
