"""A client disconnects after the first stage has put its output, and the stage then puts one more chunk."""

from kv_patches.verify import Fault
from kv_patches.verify.harness.omni_connector_stage import Pipeline, StageClient
from kv_patches.verify.harness.omni_connectors import EDGE, Rig, pool_in_use


def reproduce() -> str:
    with Rig() as rig:
        shared_memory, pool = rig.shared_memory(), rig.sender()
        pipeline = Pipeline(StageClient(), StageClient())
        pipeline.admit(rig.tag)
        for sender in (shared_memory, pool):
            sender.put(*EDGE, f"{rig.tag}_0_0", {"chunk": 0})
        pipeline.abort(rig.tag)
        for sender in (shared_memory, pool):
            sender.put(*EDGE, f"{rig.tag}_0_1", {"chunk": 1})
        files, used = len(rig.files()), pool_in_use(pool)
        if files or used:
            raise Fault(f"the aborted request left {files} files in /dev/shm and {used} bytes in the pool")
    return "the aborted request left nothing in /dev/shm or in the pool"
