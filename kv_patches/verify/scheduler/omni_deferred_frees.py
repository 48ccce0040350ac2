from vllm_omni.core.sched import omni_ar_scheduler

from kv_patches.verify import NotApplicable
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate


def reproduce() -> str:
    if not hasattr(omni_ar_scheduler, "OmniARAsyncScheduler"):
        raise NotApplicable("this vllm-omni has no async scheduler")
    scheduler = f"{omni_ar_scheduler.__name__}.OmniARAsyncScheduler"
    simulate(
        Setup(pool=4, scheduler=scheduler, transfer=peer.transfer("kv_consumer")), job("a", 8, 4, aborts=1)
    )
    return "the blocks of a request that was aborted in mid-step came back to the pool"
