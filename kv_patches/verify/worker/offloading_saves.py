from dataclasses import replace

from kv_patches.runtime import ASCEND, VLLM, release
from kv_patches.runtime.build import Build
from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions, run_cases
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario


def reproduce() -> str:
    setup, slow = Setup(async_scheduling=False), CacheOptions(ticks=(6,))
    left = job("a", 8, 6), job("b", 8, 1, aborts=2)
    loaded = job("a", 8, 1), job("b", 9, 1, Transfers(Load(8)), arrives=2)
    cases = {
        "a client left the queue": (Scenario(replace(setup, max_running=1), left), slow),
        "another connector's load got the blocks of a save": (
            Scenario(replace(setup, pool=3), loaded),
            replace(slow, beside_peer=True),
        ),
        "a session's second turn": (Scenario(setup, (job("a", 8, 1, later_chunks=((1,) * 8,)),)), slow),
    }
    if release(VLLM, ">=0.36").holds(Build.installed()):
        again = job("a", 13, 1), job("b", 9, 8, request_id="a")
        cases["a new request took the id of one whose save was under way"] = Scenario(setup, again), slow
    if release(VLLM, "<0.21").holds(Build.installed()):
        reset = Scenario(replace(setup, pool=3), (job("a", 8, 4),), resets=(2,))
        cases["a reset preempted a request during its save"] = reset, slow
    # vllm-ascend runs no hybrid model on the V2 runner.
    if release(VLLM, ">=0.26").holds(Build.installed()) and ASCEND not in Build.installed().versions:
        hybrid = replace(setup, pool=5, v2_runner=True, recurrent=True, prefix_caching=True)
        cases["the blocks of a save were zeroed"] = (
            Scenario(hybrid, (job("a", 8, 1), job("b", 12, 1, arrives=1))),
            slow,
        )
    run_cases(OffloadingSimulation, cases)
    return "the engine outlived a client that left, and each offloaded block is the KV of its key"
