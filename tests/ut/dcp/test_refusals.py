"""Requests and layouts that vllm-ascend's connector cannot serve."""

import re
import socket

import pytest

pytest.importorskip("vllm_ascend")

import zmq

from kv_patches.connectors.ascend_mooncake import puller
from kv_patches.connectors.ascend_mooncake.puller import Scope
from kv_patches.dcp.layout import Unservable
from kv_patches.transfer.refusals import REFUSED
from kv_patches.verify.harness.dcp.caches import INDEXER_IS_A_LAYER, ONE_CACHE_GROUP, Model
from kv_patches.verify.harness.dcp.deployment import deploy
from kv_patches.verify.harness.dcp.servers import AscendServer
from kv_patches.verify.harness.host import free_port
from tests.ut.dcp.layouts import MLA, MLA_MAMBA, name, side

MISSING = object()
with_cache_groups = pytest.mark.skipif(ONE_CACHE_GROUP, reason="this release has one plain kind of cache")
HYBRID = MLA if ONE_CACHE_GROUP else MLA_MAMBA


def setting(key, value):
    return lambda params: params.pop(key) if value is MISSING else params.update({key: value})


@pytest.fixture(
    scope="module", params=[(MLA, side(4, 2), side(2, 2)), (HYBRID, side(4), side(2))], ids=["dcp", "tp"]
)
def deployment(request):
    with deploy(*request.param) as deployed:
        yield deployed


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        *(
            ("remote_block_ids", value, "remote_block_ids|prefill blocks")
            for value in (MISSING, None, [], [[]], [[1]], [1, 2], "123", {"0": [1]}, 7)
        ),
        *(
            ("remote_block_ids", [bad] * 9 if ONE_CACHE_GROUP else [[bad] * 9] * 2, "remote_block_ids")
            for bad in (-1, 1.5, "1", None, 1 << 70)
        ),
        *(
            ("remote_dcp_size", value, "remote_dcp_size")
            for value in (0, -2, None, "2", 2.5, [2], True, 10**12)
        ),
        ("remote_dcp_size", 3, "does not divide"),
        ("remote_pcp_size", 0, "remote_pcp_size"),
        *(("remote_ptp_size", value, "remote_ptp_size") for value in (0, "four", 10**9)),
        ("remote_ptp_size", 1, "does not divide|below the decode TP"),
        *(
            [("num_prompt_blocks", 10, "the same prompt and block size")]
            if ONE_CACHE_GROUP
            else [
                ("remote_block_size", -8, "remote_block_size"),
                ("remote_block_size", 12, "kernel block size"),
            ]
        ),
        ("num_prompt_blocks", 2, "at most 16"),
        ("remote_engine_id", MISSING, "remote_engine_id"),
        ("remote_engine_id", ["a"], "remote_engine_id"),
        *(
            ("remote_multi_nodes_meta_mapping", value, "remote_multi_nodes_meta_mapping")
            for value in ("x", [1], {"0": 1}, {"0": {"host": 5}}, {"0": {"handshake_port": "x"}})
        ),
    ],
    ids=lambda value: "missing" if value is MISSING else repr(value)[:24],
)
def test_bad_params_fail_the_request_and_release_the_prefill_side(deployment, key, value, reason, log):
    def edit(params):
        # Newer prefill servers repeat the block size here.
        params.pop("remote_group_page_tokens", None)
        setting(key, value)(params)

    before = REFUSED.count
    audit = deployment.transfer(40, edit_params=edit)
    assert (audit.problems, audit.refused, audit.held, audit.descriptors) == ([], True, 0, 0)
    assert re.search(reason, log.messages[0])
    assert REFUSED.count == before + 1
    assert deployment.transfer(40).faults == []


@pytest.mark.parametrize("key", ["remote_host", "remote_port", "remote_request_id"])
@pytest.mark.parametrize("value", [MISSING, None, ["x"], -1], ids=["missing", "null", "list", "negative"])
def test_an_unusable_address_fails_the_request_alone(deployment, key, value, log):
    audit = deployment.transfer(40, edit_params=setting(key, value))
    assert (audit.problems, audit.refused) == ([], True)
    assert key in log.messages[0]
    assert deployment.transfer(40).faults == []


def test_a_port_in_quotes_is_refused_and_still_released(deployment):
    audit = deployment.transfer(40, edit_params=lambda p: p.update(remote_port=str(p["remote_port"])))
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)


@pytest.mark.parametrize("key", ["remote_block_ids", "remote_engine_id", "remote_host"])
def test_a_rejected_request_with_missing_params_harms_nothing(deployment, key):
    audit = deployment.transfer(40, rejected=True, edit_params=setting(key, MISSING))
    assert (audit.problems, audit.refused) == ([], False)
    assert bool(audit.held) == (key == "remote_host")


@with_cache_groups
def test_what_the_stock_planner_cannot_serve_fails_the_request_alone(monkeypatch, log):
    from vllm_ascend.core import kv_cache_interface

    novel = type("NovelSpec", (kv_cache_interface.AscendMLAAttentionSpec,), {})
    monkeypatch.setattr(kv_cache_interface, "AscendMLAAttentionSpec", novel)
    with deploy(MLA, side(2), side(2, 2)) as deployment:
        audit = deployment.transfer(40)
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)
    assert "the stock planner cannot serve" in log.messages[-1]


@with_cache_groups
def test_a_stock_plan_that_fails_halfway_writes_to_no_block(monkeypatch):
    monkeypatch.setattr(puller, "SCOPES", {Scope.NO_DCP})
    with deploy(MLA, side(2, 2), side(1)) as deployment:
        worker = deployment.decode.ranks[0].worker
        plan_pulls = worker._get_group_pulls_metadata
        monkeypatch.setattr(worker, "_get_group_pulls_metadata", lambda *args: plan_pulls(*args)[:1])
        queued = []
        monkeypatch.setattr(worker.kv_recv_thread, "_transfer_kv_cache_all_groups", queued.append)
        audit = deployment.transfer(40)
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)
    assert not any(any(task["local_block_ids"]) for task in queued)


def test_missing_block_ids_never_reach_the_stock_planner(monkeypatch):
    monkeypatch.setattr(puller, "SCOPES", {Scope.DCP})
    with deploy(MLA, side(2), side(2)) as deployment:
        audit = deployment.transfer(40, edit_params=setting("remote_block_ids", MISSING))
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)


@with_cache_groups
def test_a_prefill_server_with_larger_kernel_blocks_is_refused():
    with deploy(MLA, side(1, block_size=16), side(1, block_size=16)) as deployment:
        sizes = deployment.prefill.ranks[0].worker.vllm_config.kv_transfer_config.kv_connector_extra_config
        other = AscendServer(
            "kv_producer", Model(kernel_size=16), side(block_size=16), sizes, 24, deployment.transport
        )
        deployment.prefill = other
        audit = deployment.transfer(40)
        other.close()
    assert (audit.problems, audit.refused, audit.held, audit.descriptors) == ([], True, 0, 0)


@pytest.mark.parametrize("model", [MLA, *[MLA_MAMBA] * (not ONE_CACHE_GROUP)], ids=name)
@pytest.mark.parametrize("broken", range(2))
def test_a_failed_read_names_the_requests_own_blocks(model, broken):
    size = 8 if ONE_CACHE_GROUP else 16
    with deploy(model, side(2, 2, block_size=size), side(1, block_size=size)) as deployment:
        deployment.transport.broken = lambda rank: rank is deployment.prefill.ranks[broken]
        audit = deployment.transfer(70)
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)


def test_a_signal_to_a_port_where_nobody_listens_gives_up():
    with deploy(MLA, side(1), side(1), configured_tp=2) as deployment:
        deployment.decode.ranks[0].worker.kv_recv_thread.timeout = 0.05
        audit = deployment.transfer(40, edit_params=setting("remote_dcp_size", 0))
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)


def test_an_unanswered_signal_does_not_hold_up_later_ones():
    with deploy(MLA, side(1), side(1), configured_tp=2) as deployment:
        deployment.decode.ranks[0].worker.kv_recv_thread.timeout = 0.2
        for _ in range(2):
            audit = deployment.transfer(40, edit_params=setting("remote_dcp_size", 0))
            assert (audit.problems, audit.refused, audit.held) == ([], True, 0)


def test_a_refusal_releases_the_ranks_of_every_prefill_node():
    with deploy(MLA, side(4, 4), side(2), nodes=2) as deployment:
        audit = deployment.transfer(40, edit_params=setting("remote_block_ids", MISSING))
    assert (audit.problems, audit.refused, audit.held) == ([], True, 0)


def test_a_prefill_rank_that_answers_late_still_gets_its_done_signal():
    with deploy(MLA, side(1), side(1)) as deployment, socket.socket() as unanswered:
        thread = deployment.decode.ranks[0].worker.kv_recv_thread
        thread.timeout = 0.01
        unanswered.bind(address := ("127.0.0.1", free_port()))
        thread._send_done_recv_signal("late", *address, {})
        unanswered.close()
        with zmq.Context() as context, context.socket(zmq.ROUTER) as rank:
            rank.bind("tcp://{}:{}".format(*address))
            assert rank.poll(10_000)
            assert b"late" in rank.recv_multipart()[-1]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        pytest.param(MLA_MAMBA, "multiple of the decode TP", marks=with_cache_groups),
        (Model(heads=12), "whole prefill ranks"),
    ],
    ids=["state", "heads"],
)
def test_a_configured_pair_that_cannot_work_stops_start_up(model, reason):
    with pytest.raises(Unservable, match=f"from TP6 to TP4: .*{reason}"), deploy(model, side(6), side(4)):
        pass


@pytest.mark.skipif(not ONE_CACHE_GROUP, reason="later releases transfer these")
@pytest.mark.parametrize(
    "model", [MLA_MAMBA, Model(kernel_size=4), Model(padded=True)], ids=["state", "kernel", "gaps"]
)
def test_a_cache_that_the_release_cannot_copy_stops_start_up(model):
    with pytest.raises(Unservable, match="cannot transfer this model's cache"), deploy(model, side(), side()):
        pass


@pytest.mark.skipif(ONE_CACHE_GROUP or INDEXER_IS_A_LAYER, reason="only 0.23 splits GDN state alone")
def test_state_that_the_release_cannot_split_needs_equal_tp(monkeypatch):
    config = MLA_MAMBA.hf_config()
    del config.linear_key_head_dim
    monkeypatch.setattr(Model, "hf_config", lambda model: config)
    with deploy(MLA_MAMBA, side(2, 2), side(2)) as deployment:
        assert deployment.transfer(40).faults == []
    with pytest.raises(Unservable, match="only between equal TP"), deploy(MLA_MAMBA, side(2), side(1)):
        pass
