"""Time and repeated legs, through both halves of vLLM's MooncakeConnector."""

import itertools

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from kv_patches.connectors.mooncake.peers import REGISTERING_S
from kv_patches.connectors.mooncake.pull_socket import LOOK_UP_S, REFUSED_S
from kv_patches.connectors.mooncake.pulls import RETRY_S
from kv_patches.verify.harness.mooncake.fleet import TIMEOUT_S, LegResult, MooncakeFleet, prompt
from kv_patches.verify.harness.mooncake.ranks import TAKES_UNEQUAL_TP

pytestmark = pytest.mark.patch("worker.mooncake-pulls")
WAITS, RIGHT, ERROR = LegResult.WAITS, LegResult.RIGHT, LegResult.ERROR
UNEQUAL_TP = pytest.mark.skipif(not TAKES_UNEQUAL_TP, reason="this release needs equal TP")
ALSO_AS_A_CHILD = pytest.mark.parametrize("fleet", [False, True], ids=["alone", "as a child"], indirect=True)
SOON_S = 2 * RETRY_S


@pytest.fixture
def fleet(request):
    with MooncakeFleet(is_child=getattr(request, "param", False)) as fleet:
        yield fleet


@pytest.fixture
def pair(fleet):
    return fleet.start("kv_producer"), fleet.start("kv_consumer")


def test_pulls_that_wait_hold_up_no_other_and_end_at_the_timeout(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer", pool=200)
    legs = []
    for number in range(45):
        legs.append(decode.decode(f"lost{number}", prompt(number), prefill))
        fleet.step()
    assert fleet.through(prefill, decode, 50) is RIGHT
    fleet.wait(TIMEOUT_S - 10)
    assert {leg.result for leg in legs} == {WAITS}
    fleet.check_drained(within_s=20)
    assert {leg.result for leg in legs} == {ERROR}
    assert not prefill.ranks[0].worker.reqs_need_send


@pytest.mark.parametrize("steps", [0, 1, 3])
@ALSO_AS_A_CHILD
def test_a_client_that_leaves_gives_the_decode_blocks_back_at_once(fleet, pair, steps):
    prefill, decode = pair
    leaves, stays = (decode.decode(name, prompt(len(name)), prefill) for name in ("leaves", "stays"))
    for _ in range(steps):
        fleet.step()
    leaves.abort()
    assert fleet.wait(1, lambda: decode.taken_blocks == 3)
    for name in ("leaves", "stays"):
        prefill.prefill(name, prompt(len(name)))
    assert fleet.result(stays) is RIGHT
    fleet.check_drained()


def test_the_blocks_of_a_client_that_leaves_during_the_write_wait_for_its_end(fleet, pair):
    prefill, decode = pair
    fleet.loop.write_s = lambda: 5
    prefill.prefill("a", prompt(1))
    leg = decode.decode("a", prompt(1), prefill)
    fleet.wait(1)
    leg.abort()
    assert not fleet.wait(3, lambda: decode.taken_blocks == 0)
    fleet.check_drained(within_s=3)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=UNEQUAL_TP)])
@pytest.mark.parametrize("first_leaves", [False, True])
def test_a_decode_leg_that_waits_on_two_replicas_is_served_from_held_blocks(fleet, tp, first_leaves):
    prefill, *replicas = fleet.start("kv_producer"), *(fleet.start("kv_consumer", tp=tp) for _ in range(2))
    fleet.loop.write_s = itertools.count(0.1, 0.3).__next__
    first, second = (each.decode("a", prompt(1), prefill) for each in replicas)
    fleet.wait(0.1)
    if first_leaves:
        first.abort()
        fleet.wait(0.1)
    prefill.prefill("a", prompt(1))
    for _ in range(15):
        fleet.step(0.1)
        fleet.overwrite(prefill)
    assert (first.result, second.result) == (LegResult.ABORTED if first_leaves else RIGHT, RIGHT)
    fleet.check_drained()


def sent(fleet, prefill, decode):
    prefill.prefill("a", prompt(1))
    assert fleet.result(fleet.start("kv_consumer").decode("a", prompt(1), prefill)) is RIGHT


def expired(fleet, prefill, decode):
    prefill.prefill("a", prompt(1))
    fleet.check_drained(within_s=TIMEOUT_S + 20)


def aborted_in_the_queue(fleet, prefill, decode):
    prefill.prefill("a", prompt(1)).abort()
    fleet.step()


def test_a_pull_of_kv_that_has_expired_fails_soon(fleet, pair):
    prefill, decode = pair
    expired(fleet, *pair)
    fleet.overwrite(prefill)
    assert fleet.result(decode.decode("a", prompt(1), prefill), SOON_S) is ERROR
    fleet.check_drained()


@pytest.mark.parametrize("end", [sent, aborted_in_the_queue])
def test_a_pull_under_a_used_id_whose_prefill_leg_never_comes_fails_at_the_timeout(fleet, pair, end):
    prefill, decode = pair
    end(fleet, *pair)
    fleet.overwrite(prefill)
    assert fleet.result(decode.decode("a", prompt(1), prefill), TIMEOUT_S + 5) is ERROR
    fleet.check_drained()


@pytest.mark.parametrize("end", [sent, aborted_in_the_queue])
def test_a_client_that_has_left_does_not_free_the_kv_of_the_next_use_of_its_id(fleet, pair, end):
    prefill, decode = pair
    end(fleet, *pair)
    decode.decode("a", prompt(1), prefill).abort()
    fleet.wait(SOON_S)
    prefill.prefill("a", prompt(2))
    fleet.wait(1)
    assert fleet.result(decode.decode("a", prompt(2), prefill)) is RIGHT


@pytest.mark.parametrize(("backlog_s", "result"), [(TIMEOUT_S + 40, RIGHT), (TIMEOUT_S + 70, ERROR)])
def test_a_pull_whose_prefill_leg_is_queued_waits_past_the_timeout(fleet, backlog_s, result):
    prefill, decode = fleet.start("kv_producer", max_running=1), fleet.start("kv_consumer")
    backlog = prefill.send(prompt(3), max_tokens=80)
    prefill.prefill("a", prompt(1))
    leg = decode.decode("a", prompt(1), prefill)
    fleet.wait(backlog_s)
    backlog.abort()
    assert fleet.result(leg) is result


@pytest.mark.parametrize(
    ("end", "delay_s"),
    [(sent, TIMEOUT_S - 20), (aborted_in_the_queue, TIMEOUT_S - 20), (expired, RETRY_S / 2)],
)
def test_a_router_may_send_both_legs_again_under_the_same_id_behind_a_backlog(fleet, end, delay_s):
    prefill, decode = fleet.start("kv_producer", max_running=1), fleet.start("kv_consumer")
    end(fleet, prefill, decode)
    leg = decode.decode("a", prompt(2), prefill)
    fleet.wait(delay_s)
    backlog = prefill.send(prompt(3), max_tokens=80)
    prefill.prefill("a", prompt(2))
    assert fleet.result(leg, 60) is WAITS
    backlog.abort()
    assert fleet.result(leg) is RIGHT
    fleet.check_drained()


@ALSO_AS_A_CHILD
def test_a_prefill_leg_that_is_aborted_fails_its_pull_soon_and_no_other(fleet):
    prefill, decode = fleet.start("kv_producer", long_prefill_threshold=2), fleet.start("kv_consumer")
    pulls = [decode.decode(name, prompt(ord(name)), prefill) for name in "abc"]
    fleet.wait(0.1)
    legs = [prefill.prefill(name, prompt(ord(name))) for name in "abc"]
    legs[0].abort()
    fleet.step()
    legs[1].abort()
    assert [fleet.result(each, SOON_S) for each in pulls] == [ERROR, ERROR, RIGHT]
    fleet.check_drained()


@pytest.mark.parametrize("steps", range(4))
def test_a_prefill_leg_that_is_sent_twice_leaks_nothing_and_stalls_no_other(fleet, pair, steps):
    prefill, decode = pair
    fleet.loop.write_s = lambda: 0.025
    pulls = [decode.decode(name, prompt(ord(name)), prefill) for name in "ab"]
    prefill.prefill("a", prompt(ord("a")))
    for _ in range(steps):
        fleet.step()
    for name in "ab":
        prefill.prefill(name, prompt(ord(name)))
    assert [fleet.result(each) for each in pulls] == [RIGHT, RIGHT]
    fleet.check_drained(within_s=TIMEOUT_S + 20)


@pytest.mark.parametrize("failure", [lambda: True, lambda: 1 / 0], ids=["returns -1", "raises"])
def test_a_write_that_fails_keeps_the_kv_for_a_retry_until_the_timeout(fleet, pair, failure):
    prefill, decode = pair
    prefill.transport.fails = failure
    assert [fleet.through(prefill, decode, number) for number in (1, 2)] == [ERROR, ERROR]
    prefill.transport.fails = bool
    assert fleet.result(fleet.start("kv_consumer").decode("transfer1", prompt(1), prefill)) is RIGHT
    fleet.check_drained(within_s=TIMEOUT_S + 20)


@pytest.mark.parametrize("keeps_id", [True, False], ids=["with its engine id", "with a new engine id"])
@pytest.mark.parametrize("vanishes", [False, True], ids=["on its host", "on another host"])
def test_the_first_request_after_a_restart_is_served_under_the_old_engine_id(fleet, keeps_id, vanishes):
    old, decode = fleet.start("kv_producer", tp=2), fleet.start("kv_consumer", tp=2)
    assert fleet.through(old, decode, 1) is RIGHT
    old.kill(vanishes)
    new = fleet.restart(old, keeps_id)
    for number, limit in ((2, 2 * LOOK_UP_S), (3, 1)):
        new.prefill(f"after{number}", prompt(number))
        assert fleet.result(decode.decode(f"after{number}", prompt(number), old), limit) is RIGHT
    fleet.check_drained()


@UNEQUAL_TP
def test_a_restarted_server_is_not_pulled_from_before_all_its_workers_have_registered(fleet):
    old, decode = fleet.start("kv_producer", tp=2), fleet.start("kv_consumer")
    assert fleet.through(old, decode, 1) is RIGHT
    old.kill()
    assert fleet.result(decode.decode("while down", prompt(2), old), 2 * REFUSED_S) is ERROR
    new = fleet.restart(old, keeps_id=True)
    workers = fleet.network.bootstrap_servers[new.port].workers[0].worker_addr
    late = workers.pop(1)
    new.prefill("a", prompt(3))
    leg = decode.decode("a", prompt(3), new)
    fleet.wait(1)
    workers[1] = late
    assert fleet.result(leg, 2 * REGISTERING_S) is ERROR
    new.prefill("b", prompt(4))
    assert fleet.result(decode.decode("b", prompt(4), new), 2 * REGISTERING_S) is RIGHT


@UNEQUAL_TP
def test_a_server_that_restarts_with_another_tp_is_found(fleet, pair):
    old, decode = pair
    assert fleet.through(old, decode, 1) is RIGHT
    new = fleet.restart(old, keeps_id=True, tp=2)
    assert fleet.result(decode.decode("first", prompt(2), new), 2 * REGISTERING_S) is ERROR
    assert fleet.through(new, decode, 3) is RIGHT


def test_a_bootstrap_server_that_misses_one_query_is_asked_again(fleet, pair):
    prefill, decode = pair
    fleet.network.busy_until = fleet.loop.time() + 8
    prefill.prefill("a", prompt(1))
    assert fleet.result(decode.decode("a", prompt(1), prefill), 20) is RIGHT
