"""Handles that are refused, damaged or never used, and what becomes of their payloads."""

import pytest

from tests.e2e.omni_standalone.rig import (
    chat_body,
)
from tests.e2e.omni_standalone.two_thinkers.calls import CODES, PROMPT, assert_refused, spoken

PAYLOAD_OF_15_MB = "w0 " * 150


def test_a_refused_request_leaves_its_handle_usable(thinker, vocoder):
    handle = thinker.handle(PROMPT)
    # A name that is not listed is refused as text, with no look-up and no connection.
    renamed = {**handle, "source_host": "thinker.invalid"}
    assert_refused(vocoder.run(kv_transfer_params=renamed), 403, "--allowed-senders")
    assert_refused(vocoder.run(kv_transfer_params={**handle, "remote_stage_id": 1}), 400, "for stage 2")
    assert_refused(vocoder.run(kv_transfer_params={**handle, "prompt": [[0, 10**9]]}), 400, "max_model_len")
    assert_refused(vocoder.run(kv_transfer_params=handle, speed=5), 400, "speed")
    assert spoken(vocoder, {**handle, "data_size": 1 << 40}) == CODES


@pytest.mark.parametrize(
    "information", [{"meta": "x"}, {"codes": [1]}, {"embed": 1}, {"speaker": ["w1"]}], ids=str
)
def test_a_handle_with_other_information_is_refused_and_stays_usable(thinker, vocoder, information):
    handle = thinker.handle(PROMPT)
    changed = {**handle, "additional_information": information}
    assert_refused(vocoder.run(kv_transfer_params=changed), 400, "damaged")
    assert spoken(vocoder, handle) == CODES


@pytest.mark.parametrize("information", [{"meta": "x"}, {"meta": {"left_context_size": "x"}}], ids=str)
def test_a_handle_without_its_signature_brings_nothing_to_the_model(thinker, vocoder, information):
    changed = {**thinker.handle(PROMPT), "signature": None, "additional_information": information}
    assert_refused(vocoder.run(kv_transfer_params=changed), 400, "damaged")
    assert spoken(vocoder, {**thinker.handle(PROMPT), "signature": None}) == CODES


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
