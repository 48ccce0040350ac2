"""The scheduler halves of the push connector, and of the one that stages KV on the decode server's host."""

import json
from unittest import mock

import msgspec
import pytest

pytest.importorskip("vllm_ascend")

import zmq

from kv_patches.engine.added_fields import SAMPLE, SAMPLES
from kv_patches.verify.harness.handoff.ascend import AscendScheduling
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(before("0.35"), reason="these are the connectors of vllm-ascend 0.35")
PUSH, D2RH = "MooncakePushConnector", "MooncakeD2RHConnectorV1"
PROMPT = list(range(10))
CALLBACK = {"do_remote_prefill": True, "metaserver": "http://127.0.0.1:1"}


def step(server, name, prompt, params):
    server.add_request(f"{name}-12345678", prompt, sampling={"extra_args": {"kv_transfer_params": params}})
    planned = server.scheduler.schedule()
    server.end_step(planned)
    return planned


def ask(prompt, name="load", **notes):
    """What a decode server sends to the proxy."""
    decode = AscendScheduling(PUSH, "kv_consumer")
    decode.half._remote_worker_addresses = [(0, 0, 0, "tcp://127.0.0.1:1")]
    step(decode, name, prompt, CALLBACK | notes)
    return json.loads(json.dumps(decode.half.metaserver_client.submit.call_args.args[2]))


def sends(server, name, prompt, params):
    return bool(step(server, name, prompt, params).kv_connector_metadata.push_send_requests)


@pytest.mark.parametrize(("other", "is_stock"), [([7] * 10, False), (PROMPT * 2, True), (PROMPT[:5], True)])
def test_only_the_decode_servers_own_prompt_is_pushed_and_it_hears_of_any_other(other, is_stock):
    prefill = AscendScheduling(PUSH, "kv_producer")
    asked = {name: value for name, value in ask(PROMPT).items() if not (is_stock and "kv_patches" in name)}
    assert not sends(prefill, "other", other, dict(asked))
    [notice] = prefill.scheduler.schedule().kv_connector_metadata.push_aborted_requests.values()
    assert notice["remote_request_id"] == asked["remote_request_id"]
    assert sends(prefill, "own", PROMPT, asked)


def test_a_malformed_or_misrouted_push_is_computed_like_any_request():
    prefill, decode = (AscendScheduling(PUSH, role) for role in ("kv_producer", "kv_consumer"))
    asked = ask(PROMPT)
    for name in "remote_num_external_tokens", "remote_block_ids", "remote_worker_addresses", "remote_port":
        assert not sends(prefill, name, PROMPT, asked | {name: [[None]]})
    assert step(prefill, "decode leg", PROMPT, dict(CALLBACK)).total_num_scheduled_tokens == len(PROMPT)
    assert step(decode, "no proxy", PROMPT, {"do_remote_prefill": True}).total_num_scheduled_tokens == len(
        PROMPT
    )


def test_the_first_of_n_samples_asks_by_its_bodys_id_and_is_the_only_one_that_pushes():
    asked, prefill = ask(PROMPT, "0_body", **{SAMPLE: 0, SAMPLES: 2}), AscendScheduling(PUSH, "kv_producer")
    assert asked["request_id"] == "body"
    legs = [
        sends(prefill, f"{index}_body", PROMPT, asked | {SAMPLE: index, SAMPLES: 2}) for index in range(2)
    ]
    assert legs == [True, False]


@pytest.mark.parametrize(("prompt", "is_loaded"), [(PROMPT, True), ([7] * 10, False), (PROMPT * 2, False)])
def test_d2rh_stages_and_loads_only_a_prompts_own_hand_off(prompt, is_loaded):
    prefill, decode = (AscendScheduling(D2RH, role) for role in ("kv_producer", "kv_consumer"))
    staged = decode.half.listeningthread.ready_request
    decode.half._send_start_pull = mock.Mock(side_effect=lambda name, *_: staged.add(name) or b"ACK")
    computed, load, _ = decode.send(prompt, prefill.hand_off(PROMPT))
    assert (computed, bool(load), decode.half._send_start_pull.called) == (
        0 if is_loaded else len(prompt),
        is_loaded,
        is_loaded,
    )


def test_d2rh_releases_the_prefill_server_of_a_leg_that_the_api_server_has_rejected():
    prefill, decode = (AscendScheduling(D2RH, role) for role in ("kv_producer", "kv_consumer"))
    with zmq.Context.instance().socket(zmq.ROUTER) as rank:
        address = {"remote_host": "127.0.0.1", "remote_port": rank.bind_to_random_port("tcp://127.0.0.1")}
        params = prefill.hand_off(PROMPT) | address
        sampling = {"extra_args": {"kv_transfer_params": params}}
        decode.add_request("rejected", [0], sampling=sampling, abort_immediately=True)
        decode.abort("rejected")
        assert rank.poll(10_000)
        released = msgspec.msgpack.decode(rank.recv_multipart()[-1])
    assert released == [b"done_recving_msg", params["remote_request_id"], {}]
