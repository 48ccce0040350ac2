"""vllm-omni's copy of the KV for its next stage, together with a connector's save."""

import pytest

pytest.importorskip("vllm_omni")

from vllm.v1.outputs import KVConnectorOutput
from vllm_omni.outputs import OmniModelRunnerOutput

from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.peer import Save, Transfers, transfer
from kv_patches.verify.harness.schedulers import variants

pytestmark = pytest.mark.patch("worker.block-ownership")


@pytest.mark.parametrize("steps", [["save", "copy"], ["copy", "save"], ["copy save"]])
def test_blocks_are_freed_when_both_have_ended(steps):
    setup = variants()["vllm-omni autoregressive"](Setup(pool=4, async_scheduling=False, transfer=transfer()))
    driver = Driver(setup, OmniModelRunnerOutput)
    scheduler = driver.scheduler
    scheduler._should_transfer_kv_for_request = lambda request_id: True
    driver.add_request("a", range(7), transfers=Transfers(saves=(Save(),)))
    driver.run_steps()
    for ended in steps:
        assert free_blocks(scheduler) == 2
        report = KVConnectorOutput(finished_sending={"a"} if "save" in ended else None)
        driver.end_step(scheduler.schedule(), report, kv_extracted_req_ids=["a"] if "copy" in ended else None)
    assert (free_blocks(scheduler), scheduler.requests, scheduler.has_requests()) == (4, {}, False)
    assert not scheduler.waiting_for_transfer_free
