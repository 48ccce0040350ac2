"""vllm-omni's copy of the KV for its next stage, together with a connector's save."""

import pytest

pytest.importorskip("vllm_omni")

from vllm.v1.outputs import KVConnectorOutput
from vllm_omni.outputs import OmniModelRunnerOutput

from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Save, Transfers
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import prepare

pytestmark = pytest.mark.patch("worker.block-ownership")


@pytest.mark.parametrize("steps", [["save", "copy"], ["copy", "save"], ["copy save"]])
def test_blocks_are_freed_when_both_have_ended(steps):
    setup = variants()["vllm-omni autoregressive"](Setup(pool=4, async_scheduling=False))
    simulation = prepare(setup, job("a", 7, 1, Transfers(saves=(Save(ticks=(10**6,)),))))
    scheduler = simulation.scheduler
    scheduler._should_transfer_kv_for_request = lambda request_id: True
    simulation.step()
    for ended in steps:
        assert free_blocks(scheduler) == 2
        output = OmniModelRunnerOutput(req_ids=[], req_id_to_index={})
        output.kv_connector_output = KVConnectorOutput(finished_sending={"a"} if "save" in ended else None)
        output.kv_extracted_req_ids = ["a"] if "copy" in ended else None
        scheduler.update_from_output(scheduler.schedule(), output)
    assert (free_blocks(scheduler), scheduler.requests, scheduler.has_requests()) == (4, {}, False)
    assert not scheduler.waiting_for_transfer_free
