from dataclasses import replace

from kv_patches.verify.harness.cache.offloading import OffloadingSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions, run_cases
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Scenario


class _ResetTwice(OffloadingSimulation):
    def _reset(self) -> None:
        super()._reset()
        super()._reset()


def reproduce() -> str:
    setup, first = Setup(async_scheduling=False), job("a", 9, 8)
    short, busy = replace(first, max_tokens=1), job("busy", 1, 8)
    logprobs = job("b", 0, 1, prompt=first.prompt, arrives=6, prompt_logprobs=True)
    cases = {
        "a hit for a request that wants prompt logprobs": (
            Scenario(setup, (short, busy, logprobs)),
            CacheOptions(),
        ),
        "a load right after a reset": (Scenario(setup, (first,), resets=(5,)), CacheOptions()),
        "two resets during a save": (
            Scenario(setup, (short,), resets=(1,)),
            CacheOptions(ticks=(4,), is_reset_too=True),
        ),
    }
    run_cases(_ResetTwice, cases)
    return "requests were answered right around resets of the cache, and with their prompt logprobs"
