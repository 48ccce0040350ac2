import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.scheduler.general.stale_output import DROPPED, KEPT
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


@pytest.mark.patch("scheduler.stale-output", "scheduler.kv-delivery")
@pytest.mark.parametrize(("role", "counts"), [("kv_consumer", (True, False)), ("kv_producer", (False, True))])
def test_a_decode_server_keeps_the_stale_output_that_a_prefill_server_drops(role, counts):
    kept, dropped = KEPT.count, DROPPED.count
    simulate(Setup(pool=4, transfer=peer.transfer(role)), job("a", 7, 6), job("b", 5, 6))
    assert (KEPT.count > kept, DROPPED.count > dropped) == counts
