"""`n` above 1 with both halves of vllm-ascend's layerwise connector."""

import json

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.transfer.handoff.check import SAMPLE, SAMPLES
from kv_patches.verify.harness.handoff.layerwise import fleet
from kv_patches.verify.harness.handoff.pairs import unchecked

pytestmark = pytest.mark.patch("worker.ascend-parameters", "worker.ascend-layerwise-failures")
PROMPT = list(range(1, 11))
NAMES = ["0_body", "1_body", "2_body"]


def ask(decode):
    """What the proxy is told, once, of a body with three samples."""
    for index, name in enumerate(NAMES):
        decode.add(
            name, PROMPT, {"do_remote_prefill": True, "metaserver": "scripted", SAMPLE: index, SAMPLES: 3}
        )
    decode.run(1)
    [call] = decode.half._access_metaserver.call_args_list
    return json.loads(json.dumps(call.kwargs["message"]))


@pytest.mark.parametrize("is_stock", [False, True])
def test_the_samples_are_loaded_once_every_prefill_sample_has_written(is_stock):
    with fleet() as servers:
        with unchecked(is_stock):
            prefill = servers.start("kv_producer")
        decode = servers.start("kv_consumer")
        asked = ask(decode)
        assert asked["request_id"] == "body"
        for index in (2, 0, 1):
            assert decode.run() == {}
            prefill.add(NAMES[index], PROMPT, {**asked, SAMPLE: index, SAMPLES: 3})
            prefill.run()
        assert (decode.run(), decode.computed, decode.is_idle) == (dict.fromkeys(NAMES, "right"), 3, True)


@pytest.mark.parametrize(("prompt", "ending"), [(PROMPT, "right"), (PROMPT[::-1], "error")])
def test_the_proxy_may_ask_the_prefill_server_for_one_sample(prompt, ending):
    with fleet() as servers:
        prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
        prefill.add("body", prompt, ask(decode))
        prefill.run()
        assert (decode.run(), decode.is_idle) == (dict.fromkeys(NAMES, ending), True)


def test_samples_whose_prefill_is_for_another_prompt_all_fail():
    with fleet() as servers:
        prefill, decode = servers.start("kv_producer"), servers.start("kv_consumer")
        asked = ask(decode)
        for index, name in enumerate(NAMES):
            prefill.add(name, PROMPT[::-1], {**asked, SAMPLE: index, SAMPLES: 3})
        prefill.run()
        assert (decode.run(), decode.is_idle) == (dict.fromkeys(NAMES, "error"), True)
