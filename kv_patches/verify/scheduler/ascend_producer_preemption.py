from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.schedulers import variants
from kv_patches.verify.harness.simulation import simulate_after

PRODUCER = Setup(pool=4, long_prefill_threshold=4, transfer=peer.transfer("kv_producer"))
JOBS = (job("a", 12, 1, peer.HAND_OFF), job("b", 12, 1, peer.HAND_OFF))


def reproduce() -> str:
    simulate_after("two chunked prefills filled the pool", variants()["vllm-ascend default"](PRODUCER), *JOBS)
    return "two chunked prefills that filled the pool both finished, and handed off their whole prompts"
