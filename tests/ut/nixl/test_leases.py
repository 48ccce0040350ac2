from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")


from kv_patches.runtime import wrap
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import LEASE_S, SETUP
from kv_patches.verify.harness.nixl.network import Host
from tests.ut.nixl.steps import (
    any_policy,
    as_from_stock,
    assert_load_failed,
    between_layers,
    prefilled,
    with_heartbeats,
)
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.nixl-leases")


@any_policy
@pytest.mark.parametrize("clock", [-5000, 5000])
def test_a_leg_that_comes_after_the_lease_fails_and_leaves_nothing_in_the_cache(fleet, policy, clock):
    prefill = fleet.start("kv_producer", host=Host(clock=clock))
    decode = fleet.start("kv_consumer", kv_load_failure_policy=policy)
    work, hand_off = prefilled(fleet, prefill, "a")
    fleet.wait(LEASE_S + 2)
    fleet.overwrite(prefill)
    assert_load_failed(fleet.ask(decode, work, hand_off), policy)
    assert fleet.ask(decode, replace(work, name="again")).is_right
    fleet.check_drained()


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "beside"), [(1, 1, []), (1, 2, None), (2, 1, None)], ids=str
)
def test_of_two_servers_that_read_one_hand_off_the_slower_fails(fleet, prefill_tp, decode_tp, beside):
    prefill = fleet.start("kv_producer", replace(SETUP, tp=prefill_tp), beside=beside)
    quick, slow = (fleet.start("kv_consumer", replace(SETUP, tp=decode_tp), beside=beside) for _ in range(2))
    request = prefilled(fleet, prefill, "a")
    fleet.network.lands = lambda read: read.reader.host is quick.host
    late = slow.send(*request)
    assert fleet.ask(quick, *request).is_right
    fleet.overwrite(prefill)
    fleet.network.lands = bool
    fleet.check_drained()
    assert_load_failed(late)


def test_a_lease_that_ends_under_a_read_fails_it(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        fleet.posted_reads()
        with decode.frozen():
            fleet.wait(LEASE_S + 2)
            fleet.overwrite(prefill)
    fleet.check_drained()
    assert_load_failed(client)


def test_a_hand_off_without_a_lease_is_served_and_freed(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    for name, lease in zip("abc", [{}, {"kv_patches_lease": None}, {"kv_patches_lease": [1]}], strict=True):
        work, hand_off = prefilled(fleet, prefill, name)
        assert fleet.ask(decode, work, as_from_stock(hand_off) | lease).is_right
    fleet.check_drained()


def test_a_read_waits_for_a_server_that_freezes_before_it_has_answered(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        [read] = fleet.posted_reads()
    read.reader.land(read)
    with prefill.frozen():
        fleet.wait(5)
    fleet.check_drained(within_s=3)
    assert client.is_right


@pytest.mark.parametrize("ranks_clock", [-5000, 5000])
def test_a_lease_lasts_its_time_when_the_workers_have_another_clock(fleet, ranks_clock):
    prefill = fleet.start("kv_producer", host=Host(ranks_clock=ranks_clock))
    prefilled(fleet, prefill, "a")
    fleet.ask(prefill, job("b", 1, 1))
    fleet.wait(LEASE_S - 2)
    assert prefill.taken_blocks
    fleet.wait(4)
    fleet.check_drained()


@with_heartbeats
def test_a_renewed_lease_does_not_keep_later_ones_from_ending(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    blocks = prefill.taken_blocks
    with fleet.network.congested():
        prefilled(fleet, prefill, "never read")
        fleet.wait(LEASE_S + 5)
        assert prefill.taken_blocks == blocks
    fleet.check_drained()
    assert client.is_right


@with_heartbeats
def test_a_request_that_queues_late_in_its_lease_keeps_it(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", extra={"kv_lease_duration": 60})
    late = prefilled(fleet, prefill, "a")
    fleet.through(prefill, decode, job("b", 10, 4))
    fleet.wait(LEASE_S - 9)
    with fleet.network.congested():
        first = decode.send(*prefilled(fleet, prefill, "c"))
        fleet.wait(1)
        client = decode.send(*late)
        fleet.wait(12)
        fleet.overwrite(prefill)
    fleet.check_drained()
    assert first.is_right
    assert client.is_right


def test_a_handshake_for_a_rank_that_is_not_there_does_not_end_the_side_channel(fleet):
    prefill, wide, decode = (
        fleet.start("kv_producer"),
        fleet.start("kv_consumer", replace(SETUP, tp=2)),
        fleet.start("kv_consumer"),
    )
    work, hand_off = prefilled(fleet, prefill, "a")
    assert_load_failed(fleet.ask(wide, work, hand_off | {"tp_size": 2}))
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right


def test_a_read_that_lands_during_a_forward_pass_is_confirmed_in_that_step(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        [read] = fleet.posted_reads()
    fleet.network.deliver()
    between_layers(decode)
    decode.step()
    assert read.releases == 1
    fleet.check_drained()
    assert client.is_right


def test_a_failure_that_shows_during_a_forward_pass_reaches_the_worker(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        [read] = fleet.posted_reads()
    read.state = "NIXL_ERR_BACKEND"
    between_layers(decode)
    read.state = "DONE"
    fleet.run(lambda: client.done)
    assert_load_failed(client)


@pytest.mark.skipif(before("0.30"), reason="this release does not wait for a replicated PCP rank")
def test_a_replicated_pcp_rank_reports_each_hand_off(fleet):
    """The second TP rank plays it. Nobody reads from it, and its lease is never started."""
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import NixlBaseConnectorWorker

    def build(inner, worker, *args, **kwargs):
        inner(*args, **kwargs)
        worker.pcp_rank = worker.tp_rank

    with wrap(NixlBaseConnectorWorker, "__init__", build):
        prefill = fleet.start("kv_producer", replace(SETUP, tp=2))
    assert prefilled(fleet, prefill, "a")[1]
    fleet.check_drained(LEASE_S + 5)


@pytest.mark.skipif(not before("0.21"), reason="this release names the hand-off, and plans its ranks earlier")
def test_with_mla_every_prefill_rank_is_released(fleet):
    prefill, decode = fleet.start("kv_producer", replace(SETUP, tp=2)), fleet.start("kv_consumer")
    assert fleet.through(prefill, decode, job("first", 10, 4)).is_right
    decode.workers[0].use_mla = True
    work, hand_off = prefilled(fleet, prefill, "a")
    decode.abort(decode.send(replace(work, name="another id"), hand_off))
    assert fleet.ask(decode, job("b", 3, 1)).is_right
    fleet.check_drained()
