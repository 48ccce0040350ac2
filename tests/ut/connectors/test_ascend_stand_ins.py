"""A decode leg whose media are stand-ins, through the scheduler half of vllm-ascend's connectors."""

import json

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.handoff.ascend import AscendScheduling
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.stand_ins import FILLER, PIXELS, TOKEN_IDS, features
from tests.ut.connectors.test_ascend_parameters import CALLBACK, LAYERWISE, PULLING

pytestmark = pytest.mark.patch("worker.ascend-parameters", "worker.stand-in-media")
SETUP = Setup(async_scheduling=False, prefix_caching=True, encoder_cache=16)
PICTURE = job("a", 14, 1).with_images(Image(5, 8, content=1))
NAME = "request-12345678"


def step(server, form, params):
    """What the workers are told of the request, and its outputs."""
    sampling = {"extra_args": {"kv_transfer_params": params}}
    server.add_request(NAME, PICTURE.prompt, sampling=sampling, mm_features=features(PICTURE.images, form))
    planned = server.scheduler.schedule()
    return planned.kv_connector_metadata.requests.get(NAME), server.end_step(planned)


def pair(connector):
    return [AscendScheduling(connector, role, SETUP) for role in ("kv_producer", "kv_consumer")]


@pytest.mark.parametrize("form", [FILLER, TOKEN_IDS])
@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("connector", PULLING)
def test_a_leg_with_a_stand_in_is_loaded_or_fails(connector, is_stock, form):
    prefill, decode = pair(connector)
    _, [answer] = step(prefill, PIXELS, {"do_remote_decode": True})
    whole = json.loads(json.dumps(answer.kv_transfer_params))
    hand_off = {name: value for name, value in whole.items() if not (is_stock and "kv_patches" in name)}
    load, outputs = step(decode, form, dict(hand_off))
    assert load.num_external_tokens == len(PICTURE.prompt) and not outputs

    _, [error] = step(pair(connector)[1], form, hand_off | {"remote_port": None})
    assert "stand-in" in error.stop_reason


@pytest.mark.parametrize("form", [FILLER, TOKEN_IDS])
def test_a_layerwise_prefill_server_writes_for_a_leg_with_a_stand_in(form):
    prefill, decode = pair(LAYERWISE)
    step(decode, form, dict(CALLBACK))
    decode.half.executor.shutdown()
    message = json.loads(json.dumps(decode.half._access_metaserver.call_args.kwargs["message"]))
    write, _ = step(prefill, PIXELS, message)
    assert write is not None
