"""The check between real schedulers, runners and vLLM's Mooncake connectors, which carry the sums."""

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake")

from kv_patches.runtime import state_of
from kv_patches.transfer.checksum.rank import Carried
from kv_patches.verify.harness.mooncake import ranks
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet, prompt
from kv_patches.verify.harness.mooncake.ranks import CacheShape

pytestmark = pytest.mark.patch("worker.kv-checksum")
TP = pytest.mark.skipif(not ranks.TAKES_UNEQUAL_TP, reason="this release takes no unequal TP")
PP = pytest.mark.skipif(not ranks.TAKES_PP, reason="this release takes no PP")
GQA, MLA = CacheShape(), CacheShape(heads=1, is_mla=True)


@pytest.mark.parametrize(
    ("shape", "of_prefill", "of_decode", "is_child"),
    [
        (GQA, {}, {}, False),
        (GQA, {"tp": 2, "async_scheduling": True}, {"tp": 2, "async_scheduling": True}, True),
        pytest.param(GQA, {"tp": 2}, {}, False, marks=TP),
        pytest.param(GQA, {}, {"tp": 4}, False, marks=TP),
        pytest.param(GQA, {"tp": 4}, {"tp": 2}, False, marks=TP),
        pytest.param(MLA, {}, {"tp": 2}, False, marks=TP),
        pytest.param(CacheShape(kernel_blocks=2), {}, {}, False, marks=PP),
        pytest.param(GQA, {"pp": 2}, {"tp": 2}, False, marks=PP),
        pytest.param(GQA, {"tp": 2, "pp": 2}, {"pp": 3}, True, marks=PP),
    ],
    ids=str,
)
def test_a_sound_load_is_served_and_one_changed_value_fails_the_load(
    shape, of_prefill, of_decode, is_child, verdicts
):
    with MooncakeFleet(shape, is_child=is_child) as fleet:
        fleet.extra["kv_checksum"] = "require"
        prefill, decode = fleet.start("kv_producer", **of_prefill), fleet.start("kv_consumer", **of_decode)
        assert [fleet.through(prefill, decode, number) for number in range(3)] == [LegResult.RIGHT] * 3
        fleet.result(prefill.prefill("damaged", prompt(7)))
        for rank in prefill.ranks:
            rank._views[-1][1:, -1, 0, 0] += 1
        assert fleet.result(decode.decode("damaged", prompt(7), prefill)) is LegResult.ERROR
        assert [each.result.value for each in verdicts] == ["sound"] * 3 + ["corrupt"]
        fleet.check_drained()
        kept = [state_of(rank.worker, Carried) for rank in (*prefill.ranks, *decode.ranks)]
        assert not any(each.outgoing or each.incoming for each in kept)


@TP
def test_each_decode_replica_is_checked_by_itself(verdicts):
    with MooncakeFleet(MLA) as fleet:
        fleet.extra["kv_checksum"] = "enforce"
        prefill, decode = fleet.start("kv_producer", tp=2), fleet.start("kv_consumer", tp=2)
        fleet.result(prefill.prefill("a", prompt(7)))
        prefill.ranks[1]._views[0][1:] += 1
        assert fleet.result(decode.decode("a", prompt(7), prefill)) is LegResult.ERROR
        assert verdicts[0].ranks == [1]


def test_a_prefill_server_with_the_check_off_is_served_unchecked(verdicts):
    with MooncakeFleet() as fleet:
        prefill = fleet.start("kv_producer")
        fleet.extra["kv_checksum"] = "enforce"
        assert fleet.through(prefill, fleet.start("kv_consumer"), 1) is LegResult.RIGHT
        assert [each.reason.value for each in verdicts] == ["no_checksum"]
