"""Time and repeated legs, with real bytes through vllm-ascend's MooncakeConnectorV1."""

import random
import threading
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import zmq

pytest.importorskip("vllm_ascend")

from kv_patches.connectors.ascend_mooncake import hold_answers, leases, questions
from kv_patches.runtime import Forwarder, state_of, wrap
from kv_patches.verify.harness.dcp import servers
from kv_patches.verify.harness.dcp.copy_engine import StalledPath
from kv_patches.verify.harness.dcp.deployment import deploy
from kv_patches.verify.harness.dcp.servers import AscendServer
from tests.ut.dcp.layouts import GQA, MLA, name, side

pytestmark = pytest.mark.patch("worker.ascend-leases")
TIMEOUT_S = 480
LAYOUTS = [(MLA, side(1), side(1)), (GQA, side(4), side(1)), (MLA, side(2, 2), side(2, 2))]


def pass_time(seconds):
    """For the connector alone, and only inside `deploy`."""
    before = servers.engine.time.time
    servers.engine.time.time = lambda: before() + seconds


def expire(deployment):
    pass_time(TIMEOUT_S + 1)
    for rank in deployment.prefill.ranks:
        rank.report()


def load(deployment, params):
    """The prefill server computes another prompt, and the decode server is given `params`."""
    return deployment.transfer(40, edit_params=lambda given: given.update(params))


def is_load_error(audit):
    """The audit also follows the other prompt, which nobody reads."""
    return audit.refused and not set(audit.problems) - {
        "a prefill rank is read after it has freed the request"
    }


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: "-".join(map(name, layout)))
def test_seeded_legs_are_right_if_their_kv_is_held_and_fail_if_it_is_not(layout):
    draw, ended = random.Random(str(layout)), []
    with deploy(*layout) as deployment:
        for story in ["healthy", *draw.sample(["healthy", "late", "again"] * 3, 9)]:
            if story == "healthy":
                ended.append({})
                assert deployment.transfer(40, edit_params=ended[-1].update).faults == []
                continue
            if story == "late":
                ended.append(deployment.hand_off(40))
                expire(deployment)
            assert is_load_error(load(deployment, ended[-1] if story == "late" else draw.choice(ended)))


def after_each_copy(deployment, action):
    wrap(deployment.transport, "copy", lambda copy: (copy(), action())[0])


def release(deployment):
    """As the done signal of a repeated decode leg does."""
    tracker = deployment.prefill.ranks[0].worker.kv_send_thread.task_tracker
    tracker.update_done_task_count(f"prefill-{deployment.requests}")


@pytest.mark.parametrize("end", [lambda _: pass_time(TIMEOUT_S + 1), release], ids=["expires", "released"])
def test_kv_is_kept_until_the_read_has_ended(end):
    with deploy(MLA, side(1), side(1)) as deployment:
        freed = []
        after_each_copy(
            deployment, lambda: end(deployment) or freed.extend(deployment.prefill.ranks[0].report()[0])
        )
        assert deployment.transfer(40).faults == []
        assert freed == []


@pytest.mark.parametrize("expires", [False, True])
def test_a_read_that_outlasts_its_promise_counts_only_if_the_kv_is_still_held(expires, monkeypatch):
    monkeypatch.setattr(hold_answers, "KEEP_S", 1e-9)
    with deploy(MLA, side(1), side(1)) as deployment:
        after_each_copy(deployment, lambda: expires and expire(deployment))
        assert deployment.transfer(40).refused == expires


def test_kv_that_is_kept_for_a_reader_which_has_died_is_freed_when_the_promise_ends(monkeypatch):
    with deploy(MLA, side(1), side(1)) as deployment:
        [rank] = deployment.prefill.ranks
        wrap(
            state_of(rank.worker.kv_send_thread.task_tracker, hold_answers._Promises),
            "let_go",
            lambda _: None,
        )
        assert deployment.transfer(40).held == 1
        later = time.monotonic() + hold_answers.KEEP_S
        monkeypatch.setattr(hold_answers, "time", SimpleNamespace(monotonic=lambda: later))
        assert rank.report()[0] == {f"prefill-1-{deployment.name}"}


def test_a_promise_that_comes_too_late_keeps_no_kv_after_the_read(monkeypatch):
    """The prefill rank's thread is held up until the read has been made."""
    has_read = threading.Event()
    with deploy(MLA, side(1), side(1)) as deployment:
        assert deployment.transfer(40).faults == []
        monkeypatch.setattr(questions, "PROMPT_S", 0.2)
        promises = state_of(
            deployment.prefill.ranks[0].worker.kv_send_thread.task_tracker, hold_answers._Promises
        )
        wrap(promises, "keep", lambda keep: has_read.wait(30) and keep())
        after_each_copy(deployment, lambda: monkeypatch.setattr(questions, "PROMPT_S", 30) or has_read.set())
        assert deployment.transfer(40).faults == []


def test_a_second_reader_is_served_between_the_firsts_done_signal_and_its_letting_go():
    """Stock has two ranks of a hybrid model's request read one prefill rank, and the first releases it."""
    with deploy(MLA, side(1), side(1)) as deployment:
        thread, answers = deployment.decode.ranks[0].worker.kv_recv_thread, []

        def read_again(signal):
            signal()
            for kind in hold_answers.KEEP, hold_answers.LET_GO:
                answers.append(thread.engine.ask(thread.engine._running.task, 30, kind, "second"))

        wrap(thread, "_send_done_recv_signal", read_again)
        assert deployment.transfer(40).faults == []
        assert answers[0].is_held


def test_an_engine_that_is_replaced_after_a_device_fault_closes_and_the_new_ones_reads_are_checked():
    """vllm-ascend 0.35's recovery sets the thread's engine. An engine closes with its last reference."""
    with deploy(MLA, side(1), side(1)) as deployment:
        worker, first = deployment.decode.ranks[0].worker, {}
        worker.kv_recv_thread.engine = Forwarder(deployment.transport)
        old = weakref.ref(worker.kv_recv_thread.engine)
        assert deployment.transfer(40, edit_params=first.update).faults == []
        worker.kv_recv_thread.engine = deployment.transport
        assert old() is None
        assert is_load_error(load(deployment, first))


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_rank_holds_kv_for_the_timeout_whatever_its_schedulers_clock_says(skew):
    with deploy(MLA, side(1), side(1)) as deployment:
        [rank] = deployment.prefill.ranks
        rank.worker.kv_send_thread.task_tracker.add_req_to_process("a")
        rank.worker.kv_send_thread.add_delayed_request("a", time.time() + skew)
        assert rank.report()[0] == set()
        pass_time(TIMEOUT_S + 1)
        assert rank.report()[0] == {"a"}


def restart(deployment):
    """Under the same engine id and on the same ports."""
    old = deployment.prefill
    config = old.ranks[0].worker.vllm_config.kv_transfer_config
    old.close()
    with mock.patch("vllm.config.kv_transfer.uuid", **{"uuid4.return_value": config.engine_id}):
        sizes, transport = config.kv_connector_extra_config, deployment.transport
        new = AscendServer("kv_producer", MLA, side(1), sizes, 24, transport, kv_port=old.kv_port)
    deployment.prefill = new
    # `deploy` closes the ranks of the server that it has made.
    old.ranks, deployment.transport.broken = new.ranks, lambda rank: rank not in new.ranks


def test_a_restarted_server_is_found_and_a_hand_off_of_the_old_one_fails(monkeypatch):
    monkeypatch.setattr(leases, "SILENCE_S", 0)
    with deploy(MLA, side(1), side(1)) as deployment:
        assert deployment.transfer(40).faults == []
        unread = deployment.hand_off(40)
        restart(deployment)
        assert deployment.transfer(40).faults == []
        assert is_load_error(load(deployment, unread))


def test_a_stock_prefill_rank_is_read_as_on_stock(monkeypatch):
    monkeypatch.setattr(hold_answers, "_AnsweringSocket", lambda thread, socket: socket)
    with deploy(GQA, side(2), side(1)) as deployment:
        assert [deployment.transfer(40).faults for _ in range(2)] == [[], []]


def knows_only(kinds, monkeypatch):
    """The prefill ranks answer any other question with the handshake."""
    answer = hold_answers._AnsweringSocket._answer
    monkeypatch.setattr(
        hold_answers._AnsweringSocket,
        "_answer",
        lambda socket, message: answer(socket, message) if message[1] in kinds else None,
    )


@pytest.mark.parametrize(
    ("kinds", "fails"),
    [((hold_answers.KEEP, hold_answers.IS_HELD), False), ((hold_answers.IS_HELD,), True), ((), False)],
    ids=["promises", "only-answers", "stock"],
)
def test_a_rank_that_dies_after_the_read_fails_it_only_if_it_owes_an_answer(kinds, fails, monkeypatch):
    monkeypatch.setattr(questions, "ANSWER_S", 0.05)
    knows_only(kinds, monkeypatch)
    with deploy(MLA, side(1), side(1)) as deployment:
        deployment.decode.ranks[0].worker.kv_recv_thread._send_done_recv_signal = lambda *_: None
        monkeypatch.setattr(questions, "PROMPT_S", 30)
        after_each_copy(
            deployment, lambda: deployment.prefill.close() or monkeypatch.setattr(questions, "PROMPT_S", 0.05)
        )
        audit = deployment.transfer(40)
        deployment.prefill.ranks.clear()
        assert (audit.refused, audit.problems) == (fails, [])


def test_a_rank_that_makes_no_promise_still_fails_a_late_leg(monkeypatch):
    knows_only((hold_answers.IS_HELD,), monkeypatch)
    with deploy(MLA, side(1), side(1)) as deployment:
        first = {}
        assert deployment.transfer(40, edit_params=first.update).faults == []
        assert is_load_error(load(deployment, first))


def test_a_connection_that_has_been_forgotten_fails_no_load():
    with deploy(MLA, side(1), side(1)) as deployment, zmq.Context.instance().socket(zmq.ROUTER) as nowhere:
        assert deployment.transfer(40).faults == []
        [rank] = deployment.decode.ranks[0].worker.kv_recv_thread.engine._ranks.values()
        rank._socket.disconnect(rank._socket.last_endpoint.decode())
        rank._socket.connect(f"tcp://127.0.0.1:{nowhere.bind_to_random_port('tcp://127.0.0.1')}")
        assert deployment.transfer(40).faults == []
        assert nowhere.poll(30_000)


def test_a_read_on_a_stalled_path_keeps_its_blocks_until_it_has_landed():
    with deploy(MLA, side(1), side(1)) as deployment:
        [rank], tables = deployment.decode.ranks, deployment.tables(deployment.decode, 40, "random")
        deployment.transport.stall = stall = StalledPath()
        rank.start(deployment.admit(deployment.hand_off(40), 40, 0, tables))
        assert stall.began.wait(30)
        if stall.has_timed_out:
            rank.wait()
        finished = rank.report()[0]
        stall.end()
        rank.wait()
        assert (finished, rank.report()) == (set(), ({"decode-1"}, set(), set()))
        assert not rank.caches.wrong_layers(range(40), tables)
