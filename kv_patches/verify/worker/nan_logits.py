from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nans import overflow_after, run_failing
from kv_patches.verify.harness.simulation import prepare


def reproduce() -> str:
    overflows = job("a", 13, 3)
    with overflow_after(overflows.prompt[:6]):
        try:
            run_failing(prepare(Setup(prefix_caching=True), overflows, job("b", 9, 3)), "a")
        except Fault as fault:
            raise Fault(f"after a NaN in one request's KV, {fault}") from fault
    return "a request with NaN logits ended with an error, and its blocks left the prefix cache"
