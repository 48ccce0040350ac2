"""Requests whose payload never comes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.e2e.omni_standalone.rig import (
    INPUT_WAIT_S,
    chat_audio,
    chat_body,
    codes_in,
)
from tests.e2e.omni_standalone.two_thinkers.calls import CODES, PROMPT, assert_refused, spoken


def test_a_disconnect_ends_the_wait_for_a_payload(thinker, vocoder):
    unknown = {**thinker.handle(PROMPT), "remote_request_id": "abandoned"}
    body = {"kv_transfer_params": unknown, "request_id": "abandoned"}
    with pytest.raises(httpx.ReadTimeout):
        vocoder.http.post("/v1/stage/run", json=body, timeout=1)
    # This one times out after the first would have.
    assert_refused(vocoder.run(kv_transfer_params=unknown, request_id="awaited"), 504, "no payload")
    timed_out = [line for line in vocoder.output().splitlines() if "timed out waiting for input" in line]
    assert [line for line in timed_out if "awaited" in line]
    assert not [line for line in timed_out if "abandoned" in line]


def test_a_killed_thinker_or_a_reused_handle_fails_only_its_own_requests(
    thinker, other_thinker, vocoder, coordinator
):
    doomed, used = other_thinker, thinker.handle(PROMPT)
    assert spoken(vocoder, used) == CODES
    lost = [doomed.handle(PROMPT) for _ in range(8)]
    # Frozen first, so that it dies while the vocoder is asking it.
    os.killpg(doomed.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(9) as pool:
        limit = {"timeout": INPUT_WAIT_S + 5}
        failing = [
            pool.submit(vocoder.http.post, "/v1/stage/run", json={"kv_transfer_params": handle}, **limit)
            for handle in (*lost, used)
        ]
        time.sleep(0.5)
        doomed.kill()
        for _ in range(3):
            assert spoken(vocoder, thinker.handle(PROMPT)) == CODES
        assert not any(request.done() for request in failing)
        for request in failing:
            assert_refused(request.result(), 504, "the sender is down, or the handle has expired")
    assert spoken(vocoder, thinker.handle(PROMPT)) == CODES
    for _ in range(2):
        assert codes_in(chat_audio(coordinator.post("/v1/chat/completions", json=chat_body(PROMPT)))) == CODES
