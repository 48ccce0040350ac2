from kv_patches.verify import NotApplicable
from kv_patches.verify.harness.schedulers import has_upstream_fix, variants
from kv_patches.verify.harness.simulation import simulate_on
from kv_patches.verify.scheduler import kv_delivery, stale_output


def reproduce() -> str:
    if not has_upstream_fix():
        raise NotApplicable("scheduler.stale-output and scheduler.kv-delivery check these schedulers here")
    simulate_on(variants(), kv_delivery.CASES | stale_output.CASES)
    return "on each of vllm-ascend's schedulers, a preempted request got its own tokens and blocks"
