"""When a read has ended: on connections that lead nowhere, in a paused engine, and after an error."""

import threading
from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import LEASE_S, SETUP, Fleet
from kv_patches.verify.harness.nixl.network import SideChannelSocket
from tests.ut.nixl.steps import any_policy, as_from_stock, assert_load_failed, between_layers, prefilled

pytestmark = pytest.mark.patch("worker.nixl-leases")


def reading(fleet, decode_tp=1, **options):
    """A pair, and a request whose reads have been posted."""
    prefill = fleet.start("kv_producer")
    decode = fleet.start("kv_consumer", replace(SETUP, tp=decode_tp), **options)
    client = decode.send(*prefilled(fleet, prefill, "a"))
    with fleet.network.congested():
        return prefill, decode, client, fleet.posted_reads(decode_tp)


def test_a_question_on_a_forgotten_connection_is_asked_again_on_a_new_one(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    for name in "abc":
        client = decode.send(*prefilled(fleet, prefill, name))
        fleet.run(bool, steps=5)
        fleet.wait(1.5)
        assert fleet.run(lambda client=client: client.is_right, steps=10)
        fleet.network.forget()


def test_few_connections_are_open_to_a_silent_server_and_none_to_an_idle_one(fleet):
    prefill, _, client, [read] = reading(fleet, extra={"kv_load_timeout": 60})
    sockets = []
    with wrap(SideChannelSocket, "connect", lambda inner, socket: sockets.append(socket) or inner()):
        read.reader.land(read)
        with prefill.frozen():
            fleet.wait(15)
            assert 1 < sum(not socket.closed for socket in sockets) <= 6 < len(sockets)
        fleet.check_drained(within_s=3)
    assert client.is_right
    assert sum(not socket.closed for socket in sockets) == 1
    fleet.wait(25)
    assert all(socket.closed for socket in sockets)
    assert not fleet.network.timers


def test_a_read_fails_if_its_server_dies_before_it_has_answered(fleet):
    prefill, _, client, [read] = reading(fleet, extra={"kv_load_timeout": 5})
    read.reader.land(read)
    prefill.kill()
    fleet.check_drained(within_s=10)
    assert_load_failed(client)


def test_a_landed_read_of_a_client_that_left_needs_no_answer_and_is_not_cached(fleet):
    prefill, decode, client, [read] = reading(fleet)
    with fleet.network.congested():
        fleet.wait(1)
        decode.abort(client)
        fleet.wait(LEASE_S + 2)
        fleet.overwrite(prefill)
    read.reader.land(read)
    with prefill.frozen():
        assert fleet.run(lambda: not decode.taken_blocks, steps=5)
    assert fleet.ask(decode, replace(client.job, name="again")).is_right


def test_a_load_under_the_id_of_a_request_that_has_just_ended_is_still_confirmed(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    work, hand_off = prefilled(fleet, prefill, "a")
    fleet.wait(LEASE_S + 2)
    fleet.overwrite(prefill)
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right
    decode.abort(decode.send(job("a", 3, 4)))
    assert_load_failed(fleet.ask(decode, work, hand_off))


@pytest.mark.parametrize("decode_tp", [1, 2])
def test_a_read_that_lands_in_time_counts_though_the_pause_outlasts_the_lease(fleet, decode_tp):
    prefill, decode, client, _ = reading(fleet, decode_tp)
    with decode.paused():
        with fleet.network.congested():
            fleet.wait(10)
        fleet.wait(3 * LEASE_S)
        fleet.overwrite(prefill)
        assert not client.stream
    fleet.check_drained()
    assert client.is_right


def test_a_read_that_lands_in_a_pause_and_after_the_lease_fails(fleet):
    prefill, decode, client, _ = reading(fleet)
    with decode.paused():
        with fleet.network.congested():
            fleet.wait(LEASE_S + 2)
            fleet.overwrite(prefill)
        fleet.wait(5)
    fleet.check_drained()
    assert_load_failed(client)


def test_a_layer_polls_one_recent_read_and_each_has_its_turn(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    requests, polled = [prefilled(fleet, prefill, name, 3) for name in "abcde"], []
    for request in requests:
        decode.send(*request)
    with fleet.network.congested():
        reads = fleet.posted_reads(5)
    wrap(reads[0].reader, "check_xfer_state", lambda inner, handle: polled.append(handle) or inner(handle))
    for layers in range(1, 6):
        between_layers(decode)
        assert len(polled) == layers
    assert sorted(polled, key=reads.index) == reads
    fleet.network.now += 2
    between_layers(decode)
    assert len(polled) == len(reads)
    assert "save_kv_layer" not in vars(decode.server.executor.ranks[0].connector)


@any_policy
@pytest.mark.parametrize("failures_when_posted", [0, 1, 2])
@pytest.mark.parametrize("lease", [dict, as_from_stock], ids=["lease", "no lease"])
def test_a_read_that_lands_after_its_error_harms_nobody(fleet, policy, failures_when_posted, lease):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", kv_load_failure_policy=policy)
    work, hand_off = prefilled(fleet, prefill, "a")
    failures = iter(range(1, failures_when_posted + 1))
    fleet.network.fails_when_posted = lambda read: next(failures, False)
    client = decode.send(work, lease(hand_off))
    with fleet.network.congested():
        fleet.posted_reads()[0].error = "NIXL_ERR_BACKEND"
        fleet.run(lambda: client.done)
        assert_load_failed(client, policy)
        other = decode.send(job("b", (SETUP.pool - 2) * SETUP.block_size, 8))
        fleet.run(lambda: other.stream, steps=20)
    fleet.run(lambda: other.done)
    assert other.is_right
    fleet.check_drained(within_s=40)


def test_nixls_own_library_takes_the_one_descriptor_that_is_read_again():
    with Fleet() as fleet:
        failures = iter([True, True])
        fleet.network.fails_when_posted = lambda read: next(failures, False)
        _, _, client, [first, second, last] = reading(fleet)
        assert len(first.remote_indices) > 1
        assert (second.remote_indices, last.remote_indices) == (
            first.remote_indices,
            first.remote_indices[:1],
        )
        fleet.check_drained(within_s=40)
        assert last.state == "DONE"
        assert_load_failed(client)


def test_blocks_come_back_when_the_connection_fails_every_read(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    fleet.network.fails_when_posted = bool
    with fleet.network.congested():
        assert_load_failed(fleet.through(prefill, decode, job("a", 10, 4)))
        assert fleet.run(lambda: not decode.taken_blocks)
        assert [read.releases for read in fleet.network.reads] == [1, 1, 1]


def test_no_added_call_enters_nixl_during_a_handshake_and_no_step_waits_for_one(fleet):
    first, decode, client, [read] = reading(fleet)
    second, link, [worker] = fleet.start("kv_producer"), read.reader, decode.workers
    with fleet.network.congested():
        requests = prefilled(fleet, second, "b"), prefilled(fleet, first, "c")
    is_inside, may_leave, calls = threading.Event(), threading.Event(), []

    def add(inner):
        is_inside.set()
        calls.append(("stepped meanwhile", may_leave.wait(30)))
        return inner()

    wrap(link, "add_remote_agent", add)
    clients = [client, decode.send(*requests[0])]
    while not worker._handshake_futures:
        decode.server.step()
    assert is_inside.wait(30)
    with wrap(link, "check_remote_metadata", lambda inner: calls.append("check") or inner()):
        clients.append(decode.send(*requests[1]))
        for _ in range(3):
            decode.server.step()
    with wrap(link, "check_xfer_state", lambda inner: calls.append("poll") or inner()):
        between_layers(decode)
        for _ in range(2):
            fleet.network.timers.pop().function()
    may_leave.set()
    fleet.check_drained()
    assert calls == [("stepped meanwhile", True)]
    assert all(client.is_right for client in clients)


def test_a_step_does_not_enter_nixl_while_the_timer_polls(fleet):
    _, decode, client, [read] = reading(fleet)
    stepper, order = threading.Thread(target=decode.server.step), []

    def poll(inner):
        if stepper.ident is None:
            stepper.start()
            stepper.join(0.5)
            order.append("the timer's poll ends")
        return inner()

    wrap(read.reader, "check_xfer_state", poll)
    wrap(read.reader, "get_new_notifs", lambda inner: (inner(), order.append("the step's call ends"))[0])
    for _ in range(2):
        fleet.network.timers.pop().function()
    stepper.join()
    assert order == ["the timer's poll ends", "the step's call ends"]
    fleet.check_drained()
    assert client.is_right
