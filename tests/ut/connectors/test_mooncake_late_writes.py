"""A write that outlives its error, its answer or its writer, through both halves of vLLM's connector."""

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from kv_patches.connectors.mooncake.late_writes import CLOSED, GRACE_S, REST_S
from kv_patches.verify.harness.mooncake.fleet import TIMEOUT_S, LegResult, MooncakeFleet, prompt
from kv_patches.verify.harness.mooncake.ranks import TAKES_UNEQUAL_TP
from kv_patches.verify.harness.mooncake.transport import TRANSFER_TIMEOUT_S

pytestmark = pytest.mark.patch("worker.mooncake-failures")
WAITS, RIGHT, ERROR = LegResult.WAITS, LegResult.RIGHT, LegResult.ERROR
STALL_S = 200
SOON_S = GRACE_S + 2
ANY_PROTOCOL = pytest.mark.parametrize("protocol", ["tcp", "rdma"])


def stalled_load(fleet, prefill, decode, number=1, **stall):
    prefill.transport.stall(STALL_S, **stall)
    prefill.prefill(f"stalled{number}", prompt(number))
    leg = decode.decode(f"stalled{number}", prompt(number), prefill)
    fleet.wait(0.1)
    return leg


def answers_from_the_cache_after_the_stall(fleet, decode):
    """Other requests take every free block during the stall, and are asked again when it is over."""
    others = fleet.overwrite(decode)
    fleet.wait(STALL_S)
    again = [decode.send(list(leg.job.prompt), 2) for leg in others]
    results = {fleet.result(leg, 5) for leg in again}
    assert all(leg.loaded_tokens for leg in again[:-1])
    return results


@ANY_PROTOCOL
@pytest.mark.parametrize(("policy", "result"), [("fail", ERROR), ("recompute", RIGHT)])
@pytest.mark.parametrize("gives_up_s", [TRANSFER_TIMEOUT_S, 0.01], ids=["times out", "fails in part"])
def test_a_failed_write_lands_in_no_other_request_and_its_blocks_return(protocol, policy, result, gives_up_s):
    with MooncakeFleet(policy=policy, protocol=protocol, is_child=policy == "fail") as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        leg = stalled_load(fleet, prefill, decode, gives_up_s=gives_up_s)
        fleet.wait(gives_up_s)
        assert fleet.result(leg) is result
        assert fleet.wait(SOON_S, lambda: decode.is_idle)
        assert answers_from_the_cache_after_the_stall(fleet, decode) == {RIGHT}
        assert fleet.through(prefill, decode, 2) is RIGHT
        fleet.check_drained(within_s=TIMEOUT_S)


@pytest.mark.skipif(not TAKES_UNEQUAL_TP, reason="this release needs equal TP")
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)])
def test_each_rank_closes_its_own_engine(sizes):
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer", tp=sizes[0]), fleet.start("kv_consumer", tp=sizes[1])
        stalled_load(fleet, prefill, decode, gives_up_s=0.01)
        assert fleet.wait(SOON_S, lambda: decode.is_idle)
        assert answers_from_the_cache_after_the_stall(fleet, decode) == {RIGHT}
        assert fleet.through(prefill, decode, 2) is RIGHT


def test_an_engine_stays_open_for_the_loads_that_have_named_it():
    with MooncakeFleet() as fleet:
        prefill, slow, decode = (fleet.start(role) for role in ("kv_producer", "kv_producer", "kv_consumer"))
        earlier = decode.decode("earlier", prompt(2), slow)
        stalled_load(fleet, prefill, decode, gives_up_s=0.01)
        fleet.wait(60)
        assert fleet.through(slow, decode, 3) is RIGHT
        assert decode.taken_blocks == 6
        slow.prefill("earlier", prompt(2))
        assert fleet.result(earlier) is RIGHT
        assert earlier.loaded_tokens == 9
        assert fleet.wait(2, lambda: decode.is_idle)


def test_a_server_in_both_roles_sends_on_after_its_engine_is_replaced():
    with MooncakeFleet() as fleet:
        prefill, both, decode = (fleet.start(role) for role in ("kv_producer", "kv_both", "kv_consumer"))
        stalled_load(fleet, prefill, both, gives_up_s=0.01)
        assert fleet.wait(SOON_S, lambda: both.is_idle)
        assert fleet.through(both, decode, 2) is RIGHT


def test_writes_that_keep_failing_close_few_engines():
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer", pool=120), fleet.start("kv_consumer", pool=120)
        before = CLOSED.count
        for number in range(12):
            stalled_load(fleet, prefill, decode, number, gives_up_s=0.01)
            fleet.step(1)
        assert fleet.wait(REST_S + SOON_S, lambda: decode.is_idle)
        assert CLOSED.count - before == 2


def test_a_refusal_or_a_death_closes_no_rdma_engine():
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        before = CLOSED.count
        assert fleet.result(decode.decode("never computed", prompt(1), prefill), TIMEOUT_S + 5) is ERROR
        stalled_load(fleet, prefill, decode)
        prefill.kill()
        fleet.check_drained(within_s=2)
        fleet.wait(60)
        assert CLOSED.count == before


@ANY_PROTOCOL
@pytest.mark.parametrize("how", [{}, {"vanishes": True}, {"has_sidecar": True}], ids=str)
def test_the_blocks_of_a_dead_writer_return_and_nothing_lands_in_them(protocol, how):
    with MooncakeFleet(protocol=protocol) as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        leg = stalled_load(fleet, prefill, decode)
        prefill.kill(**how)
        assert fleet.result(leg) is ERROR
        assert fleet.wait(SOON_S, lambda: decode.is_idle)
        assert answers_from_the_cache_after_the_stall(fleet, decode) == {RIGHT}


@pytest.mark.parametrize("resets", [True, False], ids=["resets", "drops"])
def test_a_forgotten_connection_ends_its_own_load_and_no_later_one(resets):
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        leg = decode.decode("a", prompt(1), prefill)
        fleet.wait(1)
        prefill.forget_connections(resets)
        prefill.prefill("a", prompt(1))
        assert fleet.through(prefill, decode, 2) is RIGHT
        fleet.check_drained(within_s=SOON_S + (60 if resets else TIMEOUT_S + 60))
        assert leg.result is ERROR


def test_a_pause_of_the_decode_server_does_not_keep_its_engine_open():
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        leg = stalled_load(fleet, prefill, decode)
        decode.pause()
        fleet.wait(TRANSFER_TIMEOUT_S + SOON_S)
        decode.resume()
        assert fleet.wait(1, lambda: decode.is_idle)
        assert leg.result is ERROR
        assert answers_from_the_cache_after_the_stall(fleet, decode) == {RIGHT}


@pytest.mark.parametrize("protocol", ["nvlink", "tcp"], ids=["not closable", "no second engine"])
def test_where_no_engine_can_be_closed_the_blocks_wait_for_the_writers_death(protocol):
    with MooncakeFleet(protocol=protocol) as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        decode.transport.can_register = False
        assert fleet.result(stalled_load(fleet, prefill, decode, gives_up_s=0.01)) is ERROR
        fleet.wait(60)
        assert answers_from_the_cache_after_the_stall(fleet, decode) == {RIGHT}
        assert fleet.through(prefill, decode, 2) is RIGHT
        assert decode.taken_blocks == 3
        prefill.kill()
        fleet.check_drained(within_s=10)


def test_the_source_of_a_failed_write_is_kept_for_a_retry_and_its_reuse_harms_nobody():
    with MooncakeFleet() as fleet:
        prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
        assert fleet.result(stalled_load(fleet, prefill, decode, gives_up_s=0.01)) is ERROR
        prefill.transport.stall(0)
        fleet.overwrite(prefill)
        retry = decode.decode("stalled1", prompt(1), prefill)
        assert (fleet.result(retry), retry.loaded_tokens) == (RIGHT, 9)
        fleet.check_drained(within_s=SOON_S)
        fleet.overwrite(prefill)
        assert answers_from_the_cache_after_the_stall(fleet, decode) == {RIGHT}
