import threading
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import zmq

from kv_patches.runtime import wrap
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import LEASE_S, SETUP
from kv_patches.verify.harness.nixl.network import SideChannelSocket
from tests.ut.nixl.steps import any_policy, as_from_stock, assert_load_failed, prefilled, with_heartbeats

pytestmark = pytest.mark.patch("worker.nixl-peers")


def connected(fleet, decode_tp=1, **options):
    prefill = fleet.start("kv_producer", engine_id="fixed")
    decode = fleet.start("kv_consumer", replace(SETUP, tp=decode_tp), **options)
    assert fleet.through(prefill, decode, job("first", 10, 4)).is_right
    return prefill, decode


@any_policy
@pytest.mark.parametrize(("decode_tp", "beside"), [(1, None), (2, [])], ids=str)
def test_a_request_for_a_frozen_server_ends_at_the_limit_and_its_read_harms_nobody(
    fleet, policy, decode_tp, beside
):
    prefill, decode = connected(
        fleet, decode_tp, beside=beside, extra={"kv_load_timeout": " 12 "}, kv_load_failure_policy=policy
    )
    request = prefilled(fleet, prefill, "a")
    with prefill.frozen():
        client = decode.send(*request)
        fleet.wait(11)
        assert not client.done
        fleet.wait(4)
        fleet.run(lambda: client.done)
        assert_load_failed(client, policy)
        assert decode.taken_blocks == 3
        other = decode.send(job("b", 30, 20))
        fleet.run(lambda: other.stream)
    fleet.run(lambda: other.done)
    assert other.is_right
    fleet.check_drained()


def test_a_read_that_lands_while_the_decode_server_is_paused_is_not_overdue(fleet):
    prefill, decode = connected(fleet, extra={"kv_load_timeout": 5})
    work, hand_off = prefilled(fleet, prefill, "a")
    client = decode.send(work, as_from_stock(hand_off))
    with fleet.network.congested():
        [read] = fleet.posted_reads()
    read.reader.land(read)
    with decode.frozen():
        fleet.wait(10)
    fleet.check_drained()
    assert client.is_right


@pytest.mark.parametrize("limit", [0.5, 6])
def test_a_load_outlasts_the_limit_while_its_server_answers_that_it_holds_the_hand_off(fleet, limit):
    prefill, decode = connected(fleet, extra={"kv_load_timeout": limit})
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        fleet.wait(12)
        if limit > 1:
            fleet.network.forget()
        fleet.wait(12)
    fleet.check_drained()
    assert client.is_right


def test_a_load_on_a_stalled_path_fails_once_its_server_has_let_the_hand_off_go(fleet):
    prefill, decode = connected(fleet, extra={"kv_load_timeout": 6})
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.stalled():
        fleet.wait(LEASE_S - 2)
        assert not client.done
        fleet.wait(4)
        fleet.overwrite(prefill)
        fleet.wait(8)
        assert_load_failed(client)
        assert decode.taken_blocks
    fleet.check_drained()


@with_heartbeats
def test_a_load_from_a_stock_server_outlasts_the_limit_only_while_other_reads_land(fleet):
    prefill, decode = connected(fleet, extra={"kv_load_timeout": 6})

    def send(name):
        work, hand_off = prefilled(fleet, prefill, name)
        return decode.send(work, as_from_stock(hand_off))

    client = send("a")
    with fleet.network.congested():
        [slow] = fleet.posted_reads()
    fleet.network.lands = lambda read: read is not slow
    for name in "bcde":
        send(name)
        fleet.wait(4)
    assert not client.done
    fleet.wait(10)
    assert_load_failed(client)


def test_a_pause_does_not_count_towards_the_limit(fleet):
    prefill, decode = connected(fleet, extra={"kv_load_timeout": 10})
    work, hand_off = prefilled(fleet, prefill, "a")
    client = decode.send(work, as_from_stock(hand_off))
    with fleet.network.congested():
        fleet.posted_reads()
        with decode.paused():
            fleet.wait(15)
        fleet.wait(4)
    fleet.check_drained()
    assert client.is_right


def test_a_known_engine_at_an_address_that_is_none_fails_only_that_load(fleet):
    prefill, decode = connected(fleet, extra={"kv_load_timeout": 4})
    work, hand_off = prefilled(fleet, prefill, "a")
    client = decode.send(work, hand_off | {"remote_host": "no such host"})
    with (
        mock.patch.object(SideChannelSocket, "connect", side_effect=zmq.ZMQError(zmq.EINVAL)),
        fleet.network.congested(),
    ):
        fleet.wait(8)
    assert_load_failed(client)


@pytest.mark.parametrize("limit", [0, "soon"])
def test_a_limit_that_is_no_time_is_refused_by_name(fleet, limit):
    with pytest.raises(ValueError, match="kv_load_timeout"):
        fleet.start("kv_consumer", extra={"kv_load_timeout": limit})


@pytest.mark.parametrize("changes", [{}, {"tp": 2, "pool": 24}], ids=str)
def test_a_restarted_server_is_found_at_once_and_its_old_hand_offs_fail(fleet, changes):
    prefill, decode = connected(fleet)
    before, after = prefilled(fleet, prefill, "a"), prefilled(fleet, prefill, "b")
    prefill = fleet.restart(prefill, **changes)
    assert fleet.through(prefill, decode, job("c", 10, 4)).is_right
    fleet.overwrite(prefill)
    for old in (before, after):
        assert_load_failed(fleet.ask(decode, *old))
        assert fleet.through(prefill, decode, job(f"after {old[0].name}", 10, 4)).is_right
    fleet.check_drained()
    assert len(decode.workers[0].nixl_wrapper.peers) == len(prefill.workers)


def test_a_stock_servers_hand_off_is_not_read_from_its_patched_successor(fleet):
    prefill, decode = connected(fleet)
    if hasattr(decode.workers[0], "_mark_remote_engine_invalid"):
        pytest.skip("stock reads it too")
    work, hand_off = prefilled(fleet, prefill, "a")
    prefill = fleet.restart(prefill)
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right
    assert_load_failed(fleet.ask(decode, work, as_from_stock(hand_off)))


def test_a_hand_off_without_a_lease_is_read_again_once_the_worker_has_evicted_its_server(fleet):
    prefill, decode = connected(fleet, extra={"engine_ttl": 100})
    if not hasattr(decode.workers[0], "_evict_stale_engines"):
        pytest.skip("this release evicts no server")
    prefill = fleet.restart(prefill)
    assert fleet.through(prefill, decode, job("a", 10, 4)).is_right
    fleet.wait(101)
    assert fleet.through(fleet.start("kv_producer"), decode, job("b", 10, 4)).is_right
    work, hand_off = prefilled(fleet, prefill, "c")
    assert fleet.ask(decode, work, as_from_stock(hand_off)).is_right


def test_a_broken_connection_fails_only_the_reads_that_were_on_it(fleet):
    prefill, decode = connected(fleet)
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        fleet.posted_reads()
        fleet.network.cut(prefill.host)
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right
    assert_load_failed(client)


def test_a_server_that_another_has_replaced_is_let_go(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    for name in "abc":
        assert fleet.through(prefill, decode, job(name, 10, 4)).is_right
        prefill = fleet.restart(prefill)
    assert len(decode.workers[0].nixl_wrapper.peers) == 1


def test_a_server_is_not_evicted_under_a_read(fleet):
    prefill, decode = connected(fleet, extra={"engine_ttl": 2})
    other = fleet.start("kv_producer")
    client = decode.send(*prefilled(fleet, prefill, "a"))
    fleet.network.lands = lambda read: read.source.host is other.host
    fleet.wait(4)
    assert fleet.through(other, decode, job("b", 10, 4)).is_right
    fleet.network.lands = bool
    fleet.check_drained()
    assert client.is_right


def test_a_handshake_with_the_wrong_tp_size_does_not_spoil_the_next(fleet):
    prefill, decode = fleet.start("kv_producer", replace(SETUP, tp=2)), fleet.start("kv_consumer")
    work, hand_off = prefilled(fleet, prefill, "a")
    assert_load_failed(fleet.ask(decode, work, hand_off | {"tp_size": 1}))
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right


def test_a_silent_server_does_not_delay_the_handshake_with_another(fleet):
    silent, healthy, decode = (fleet.start(role) for role in ("kv_producer", "kv_producer", "kv_consumer"))
    requests = prefilled(fleet, silent, "a"), prefilled(fleet, healthy, "b")
    has_connected, order = threading.Event(), []

    def shake_hands(inner, host, port):
        if port == silent.host.port:
            order.append(has_connected.wait(5))
        try:
            return inner(host, port)
        finally:
            has_connected.set()

    wrap(decode.workers[0], "_nixl_handshake", shake_hands)
    clients = [decode.send(*request) for request in requests]
    fleet.check_drained()
    assert order == [True]
    assert all(client.is_right for client in clients)


@any_policy
def test_an_error_while_reads_are_posted_fails_the_load(fleet, policy):
    prefill, decode = connected(fleet, kv_load_failure_policy=policy)
    name = next(
        each for each in ("_compute_desc_ids", "_get_block_descs_ids") if each in dir(decode.workers[0])
    )
    with mock.patch.object(decode.workers[0], name, side_effect=AssertionError):
        assert_load_failed(fleet.through(prefill, decode, job("a", 10, 4)), policy)
    fleet.check_drained(within_s=40)
