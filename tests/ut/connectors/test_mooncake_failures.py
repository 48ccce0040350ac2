import asyncio
import contextlib
import dataclasses
import socket
import threading
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import zmq
from vllm.v1.request import RequestStatus

from kv_patches.connectors.mooncake import connections, late_writes
from kv_patches.verify.harness.reports.decoder import ONE_GROUP, TWO_GROUPS, Ending
from tests.ut.connectors import mooncake_sockets as mooncake

pytestmark = pytest.mark.patch("worker.mooncake-failures")
not_flat = pytest.mark.skipif(mooncake.FLAT_BLOCKS, reason="0.18 has one group, and one worker for each rank")
BEFORE_0_36 = not hasattr(mooncake.module, "MooncakeBaseConnector")
from_0_36 = pytest.mark.skipif(BEFORE_0_36, reason="this release has one Mooncake protocol")
any_policy = pytest.mark.parametrize(
    ("policy", "ending"), [("fail", Ending.ERROR), ("recompute", Ending.RECOMPUTED)]
)
any_model = pytest.mark.parametrize("windows", [ONE_GROUP, pytest.param(TWO_GROUPS, marks=not_flat)])
MULTI = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_consumer",
    "kv_connector_extra_config": {"connectors": [mooncake.CONSUMER, mooncake.CONSUMER]},
}


class Pair(mooncake.DecodeServer):
    def __init__(self, *arguments, tp=1, **options):
        super().__init__(*arguments, **options)
        self.prefill = mooncake.Prefill(tp)
        self.worker = self.prefill.workers[0]

    def ask(self, *request_ids, **options):
        """Returns the blocks that the prefill workers are to write."""
        for request_id in request_ids:
            self.add(request_id, self.prefill, **options)
        return set().union(*map(self.pull_at, self.prefill.workers))

    def pull_at(self, worker):
        assert self.run(until=worker.has_message)
        return worker.await_pull()

    def ending(self, request_id):
        assert self.run(until=lambda: self.endings[request_id] is not Ending.WAITS)
        return self.endings[request_id]

    def keeps(self, blocks, for_s=0.1):
        """They stay out of the pool, and no second request has them."""
        return not self.run(until=lambda: self.references(blocks) != {1}, limit_s=for_s)

    def drained(self):
        assert self.run(until=lambda: self.is_idle and not self.scheduler.has_requests())
        return self.endings


class Link:
    """The network before a prefill worker. While it is not open, the kernel alone accepts connections."""

    def __init__(self, worker):
        self._target = ("127.0.0.1", int(worker.address.rpartition(":")[2]))
        self._port, self._ends, self.open = 0, [], threading.Event()
        self.listen()
        worker.address = f"tcp://127.0.0.1:{self._port}"

    def listen(self):
        self._listener = socket.create_server(("127.0.0.1", self._port))
        self._port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.open.wait()
                far = socket.create_connection(self._target)
                self._ends += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        self.open.clear()
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()


@pytest.fixture
def servers(monkeypatch):
    """No engine is closed here, so blocks return only at an answer or a death."""
    monkeypatch.setattr(late_writes, "GRACE_S", 3600)
    with contextlib.ExitStack() as stack:

        def make(*arguments, linked=False, **options):
            pair = Pair(*arguments, **options)
            stack.callback(lambda: pair.prefill.die())
            if linked:
                pair.link = stack.enter_context(contextlib.closing(Link(pair.worker)))
            return pair

        yield make


FAILURES = {
    "names the request": lambda s: s.worker.answer(err_reqs=["a"], err_msg="no"),
    "refuses the batch": lambda s: s.worker.answer("ERROR", err_msg="no"),
    "leaves it out": lambda s: s.worker.answer(),
    "sends nonsense": lambda s: s.worker.send(b"\xc1"),
    "dies": lambda s: s.prefill.die(),
}


@pytest.mark.parametrize("failure", FAILURES)
@any_policy
@any_model
def test_a_failed_pull_ends_as_the_policy_says(servers, failure, policy, ending, windows):
    pair = servers(windows, policy)
    pair.ask("a")
    FAILURES[failure](pair)
    assert pair.drained() == {"a": ending}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_spares_the_requests_of_its_batch_that_have_arrived(servers, failure):
    pair = servers()
    pair.ask("a", "b", max_tokens=40)
    pair.worker.answer("CONTINUE", ok_reqs=["b"])
    pair.ending("b")
    FAILURES[failure](pair)
    assert pair.drained() == {"a": Ending.ERROR, "b": Ending.RESUMED}


@any_policy
def test_a_failed_write_of_a_stock_worker_keeps_its_blocks_until_the_engine_is_closed(
    servers, policy, ending
):
    pair = servers(policy=policy)
    blocks, worker = pair.ask("a"), pair.ranks[0].connector_worker
    port = worker.rpc_port
    with mock.patch.object(late_writes, "GRACE_S", 0.5):
        pair.worker.answer(err_reqs=["a"], err_msg="Mooncake transfer engine returned -1")
        assert pair.ending("a") is ending
        assert pair.run(until=lambda: 0 in pair.references(blocks))
    assert worker.rpc_port != port
    assert pair.drained() == {"a": ending}


@any_policy
@any_model
def test_a_request_fails_on_time_and_its_blocks_wait_for_the_late_write(servers, policy, ending, windows):
    pair = servers(windows, policy)
    pair.ask("shares a prefix")
    pair.worker.answer(ok_reqs=["shares a prefix"])
    pair.drained()
    with mooncake.shortest_timeout():
        blocks = pair.ask("a", max_tokens=500)
        assert pair.ending("a") is ending
    assert pair.keeps(blocks)
    pair.abort("a")
    assert pair.keeps(blocks)
    pair.worker.answer(ok_reqs=["a"])
    assert pair.drained()["a"] is ending


@pytest.mark.parametrize("connector", [mooncake.CONSUMER, MULTI], ids=["alone", "as a child"])
def test_a_recomputed_request_outlives_the_load_that_one_of_its_ranks_still_awaits(servers, connector):
    pair = servers(policy="recompute", connector=connector, ranks=2)
    blocks = pair.ask("a", max_tokens=1500)
    pair.worker.answer(err_reqs=["a"])
    pair.pull_at(pair.worker)
    assert pair.ending("a") is Ending.RECOMPUTED
    assert pair.keeps(blocks)
    pair.worker.answer(ok_reqs=["a"])
    assert pair.run(until=lambda: pair.references(blocks) == {0})
    assert pair.scheduler.requests["a"].status == RequestStatus.RUNNING


@pytest.mark.skipif(not BEFORE_0_36, reason="stock itself loads nothing more after a failed load")
def test_an_unknown_connectors_offer_is_not_declined_but_waits_for_the_abandoned_load(servers):
    pair = servers(policy="recompute", connector=MULTI, ranks=2)
    pair.ask("a")
    unknown = pair.scheduler.connector._connectors[1]
    offer, admit = mock.Mock(return_value=(4, True)), mock.Mock()
    unknown.__class__ = type("Unknown", (type(unknown),), {"__module__": __name__})
    unknown.get_num_new_matched_tokens, unknown.update_state_after_alloc = offer, admit
    pair.worker.answer(err_reqs=["a"])
    pair.pull_at(pair.worker)
    assert pair.run(until=lambda: offer.called)
    assert not pair.run(until=lambda: admit.called, limit_s=0.1)
    pair.worker.answer(ok_reqs=["a"])
    assert pair.run(until=lambda: admit.called)
    assert admit.call_args.args[2] == 4


def test_a_new_request_under_the_id_of_an_abandoned_load_waits_for_its_end(servers):
    pair = servers(policy="recompute", ranks=2)
    blocks = pair.ask("a")
    pair.worker.answer(err_reqs=["a"])
    pair.pull_at(pair.worker)
    assert pair.run(until=lambda: not pair.scheduler.requests)
    pair.add("a", pair.prefill)
    assert pair.keeps(blocks)
    assert not pair.worker.has_message()
    pair.worker.answer(ok_reqs=["a"])
    for _ in pair.ranks:
        pair.pull_at(pair.worker)
        pair.worker.answer(ok_reqs=["a"])
    assert pair.drained() == {"a": Ending.RESUMED}


@any_policy
def test_a_broken_connection_keeps_the_blocks_until_the_answer_comes_over_a_new_one(servers, policy, ending):
    pair = servers(policy=policy, linked=True)
    pair.link.open.set()
    blocks = pair.ask("a")
    pair.link.cut()
    assert pair.ending("a") is ending
    assert pair.run(until=lambda: pair.references(blocks) == {1})
    assert pair.keeps(blocks, for_s=0.8)
    # A router forgets the old connection only while it is listening, as a real worker's always is.
    assert not pair.run(until=pair.worker.has_message, limit_s=0.1)
    pair.link.open.set()
    # A router drops what it sends before it has seen the new connection.
    assert pair.run(
        until=lambda: pair.worker.has_message() or pair.worker.answer(ok_reqs=["a"]) or pair.is_idle
    )
    assert pair.drained() == {"a": ending}


def test_a_worker_that_is_frozen_for_longer_than_a_handshake_may_take_is_waited_for(servers):
    pair = servers(linked=True)
    pair.ranks[0].connector_worker.async_zmq_ctx.setsockopt(zmq.HANDSHAKE_IVL, 50)
    pair.add("a", pair.prefill)
    assert not pair.run(until=lambda: pair.endings["a"] is not Ending.WAITS, limit_s=1)
    pair.link.open.set()
    pair.pull_at(pair.worker)
    pair.worker.answer(ok_reqs=["a"])
    assert pair.drained() == {"a": Ending.RESUMED}


@pytest.mark.skipif(hasattr(mooncake.module, "_lost_peer_monitor"), reason="stock gives up at a refusal")
def test_a_pull_outlasts_a_sidecar_that_refuses_connections_while_it_restarts(servers):
    pair = servers(linked=True)
    pair.link.close()
    pair.add("a", pair.prefill)
    assert not pair.run(until=lambda: pair.endings["a"] is not Ending.WAITS, limit_s=1)
    pair.link.listen()
    pair.link.open.set()
    pair.pull_at(pair.worker)
    pair.worker.answer(ok_reqs=["a"])
    assert pair.drained() == {"a": Ending.RESUMED}


def test_a_pull_that_times_out_before_it_is_sent_is_never_sent(servers):
    pair = servers(linked=True)
    with mooncake.shortest_timeout():
        pair.add("a", pair.prefill)
        assert pair.drained() == {"a": Ending.ERROR}
    pair.link.open.set()
    assert not pair.run(until=pair.worker.has_message, limit_s=0.3)


@pytest.mark.parametrize(
    "parameters",
    [{"remote_engine_id": "another"}, {"remote_bootstrap_addr": ""}, {"remote_bootstrap_addr": 5}],
)
def test_a_prefill_server_that_cannot_be_looked_up_fails_each_request(servers, parameters):
    pair = servers()
    for request_id in "ab":
        pair.add(request_id, pair.prefill, **parameters)
        assert pair.drained()[request_id] is Ending.ERROR


@pytest.mark.parametrize("address", ["refuses", "is silent", "is no text"])
def test_a_wrong_bootstrap_address_fails_no_other_request_of_its_step(servers, address):
    pair = servers()
    with socket.socket() as wrong:
        wrong.bind(("127.0.0.1", 0))
        if address == "is silent":
            wrong.listen()
        url = 5 if address == "is no text" else f"http://127.0.0.1:{wrong.getsockname()[1]}"
        pair.add("a", pair.prefill, remote_bootstrap_addr=url)
        pair.ask("b")
        pair.worker.answer(err_reqs=["a"], ok_reqs=["b"])
        assert pair.drained() == {"a": Ending.ERROR, "b": Ending.RESUMED}


def test_a_refused_request_does_not_make_the_next_one_depend_on_the_bootstrap_server(servers):
    pair = servers()
    pair.ask("a")
    pair.worker.answer(err_reqs=["a"])
    pair.drained()
    pair.ask("b", remote_bootstrap_addr="")
    pair.worker.answer(ok_reqs=["b"])
    assert pair.drained()["b"] is Ending.RESUMED


def test_a_prefill_server_that_was_dead_before_its_first_pull_fails_the_request(servers):
    pair = servers()
    pair.prefill.die()
    pair.add("a", pair.prefill)
    assert pair.drained() == {"a": Ending.ERROR}


@from_0_36
@any_policy
@any_model
def test_the_pull_connector_still_fails_a_load_whose_server_is_not_found(servers, policy, ending, windows):
    pair = servers(windows, policy, mooncake.CONSUMER | {"kv_connector": "MooncakePullConnector"})
    pair.add("a", pair.prefill, remote_engine_id="another")
    assert pair.drained() == {"a": ending}


@from_0_36
@any_policy
def test_a_layerwise_answer_that_leaves_out_a_layer_fails_its_load(request, servers, policy, ending):
    layerwise = mooncake.CONSUMER | {"kv_connector_extra_config": {"transfer_mode": "layerwise"}}
    pair = servers(policy=policy, connector=layerwise)
    worker = pair.ranks[0].connector_worker
    request.addfinalizer(worker.shutdown)  # At the interpreter's exit it would wait for ever.
    layers = list(worker.kv_cache_config.transfer_group_index_by_layer)
    worker._layer_index_by_name = dict.fromkeys(layers, 0)  # As when the cache is registered.
    for request_id, covered in (("a", layers[1:]), ("b", layers)):
        pair.ask(request_id)
        pair.worker.answer(ok_reqs=[request_id], covered_layers=covered)
        pair.drained()
    assert pair.endings == {"a": ending, "b": Ending.RESUMED}


def test_a_connection_serves_another_pull_only_after_a_success_and_only_while_it_is_new(servers):
    pair, askers = servers(), []

    def pull(request_id, field, reuse_s=60):
        with mock.patch.object(connections, "REUSE_S", reuse_s):
            pair.ask(request_id)
            askers.append(pair.worker.asker)
            pair.worker.answer(**{field: [request_id]})
            pair.drained()
            loop = pair.ranks[0].connector_worker.receiver_loop
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()

    pull("a", "ok_reqs")
    pull("b", "err_reqs")
    pull("c", "ok_reqs", reuse_s=0)
    pull("d", "ok_reqs", reuse_s=0)
    assert [askers.index(each) for each in askers] == [0, 0, 2, 3]
    assert pair.endings == dict.fromkeys("acd", Ending.RESUMED) | {"b": Ending.ERROR}


def test_a_prefill_server_that_comes_back_on_other_ports_is_found(servers):
    pair = servers()
    pair.ask("a")
    pair.worker.answer(ok_reqs=["a"])
    pair.drained()
    pair.prefill.die()
    pair.prefill = mooncake.Prefill()
    for request_id in "bc":
        pair.ask(request_id)
        pair.prefill.workers[0].answer(ok_reqs=[request_id])
    assert pair.drained() == dict.fromkeys("abc", Ending.RESUMED)


def test_layouts_that_do_not_pair_fail_the_request(servers):
    pair = servers()
    pair.prefill.workers.clear()
    pair.add("a", pair.prefill)
    assert pair.drained() == {"a": Ending.ERROR}
    pair.worker.die()


@not_flat
@any_policy
@pytest.mark.parametrize("last_answer", [{"ok_reqs": ["a"]}, {"err_reqs": ["a"]}])
def test_blocks_are_kept_until_every_prefill_worker_has_answered(servers, last_answer, policy, ending):
    pair = servers(policy=policy, tp=2)
    blocks = pair.ask("a")
    pair.worker.answer(err_reqs=["a"])
    assert pair.ending("a") is ending
    assert pair.keeps(blocks)
    pair.prefill.workers[1].answer(**last_answer)
    assert pair.drained() == {"a": ending}


def test_a_failed_clean_up_pull_is_not_reported(servers):
    pair = servers()
    pair.add("aborted", pair.prefill)
    pair.abort("aborted")
    pair.ask("a")
    pair.worker.answer("ERROR")
    with mock.patch.object(pair, "end_step", wraps=pair.end_step) as end_step:
        pair.drained()
    assert [name for call in end_step.mock_calls for name in call.args[1].finished_recving or ()] == ["a"]


def real_prefill_worker(pair, **blocks_by_transfer):
    """The connector's own, in place of the scripted one. It has no cache, so it moves no data."""
    setup = dataclasses.replace(pair.setup, transfer={**mooncake.CONSUMER, "kv_role": "kv_producer"})
    pair.producer = mooncake.make_rank(setup)
    worker, listening = pair.producer.connector_worker, threading.Event()
    worker.register_worker_with_bootstrap, worker.block_len = mock.AsyncMock(), 1
    for transfer_id, blocks in blocks_by_transfer.items():
        (ready := asyncio.Event()).set()
        groups = blocks if mooncake.FLAT_BLOCKS else [blocks]
        worker.reqs_need_send[transfer_id] = mooncake.module.SendBlockMeta(
            transfer_id, transfer_id, groups, ready
        )
    asyncio.run_coroutine_threadsafe(worker._mooncake_sender_listener(listening), worker.sender_loop)
    assert listening.wait(10)
    pair.worker.address = f"tcp://127.0.0.1:{worker.side_channel_port}"


def test_a_request_that_the_real_prefill_worker_refuses_takes_no_other_of_its_batch_with_it(servers):
    pair = servers()
    real_prefill_worker(pair, a=[1], b=[2, 3, 4])
    pair.add("a", pair.prefill)
    pair.add("b", pair.prefill)
    assert pair.drained() == {"a": Ending.ERROR, "b": Ending.RESUMED}
