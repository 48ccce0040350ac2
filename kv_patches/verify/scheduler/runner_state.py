from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import simulate_after


def reproduce() -> str:
    simulate_after("a cache reset under PP 2", Setup(pp=2), job("a", 4, 3), resets=(1,))
    return "a request whose first token was dropped resumed on every PP stage"
