"""Runs the same seeds on stock and under selections of patches, on each scheduler in turn.

A process cannot take a patch off. So one imports the engine with the plugin off, and forks for each
value of KV_PATCHES. vllm-ascend's own patches thus land first here, and last in the other tests.
"""

import gc
import json
import logging
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import kv_patches
from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.assessment import State, assess
from kv_patches.runtime.build import Build
from kv_patches.verify import Fault
from kv_patches.verify.harness import host

STOCK, ALL, OBSERVE, BACKPORTS = "0", "all", "observe", "backports"
_MARK = "faults: "


def run(seeds, every_selection):
    """By selection and seed: the `fault`, or its `steps`, whether it `preempts` and what jobs `loaded`."""
    command = [sys.executable, "-m", __name__, str(seeds), str(int(every_selection))]
    done = subprocess.run(command, env={**os.environ, "KV_PATCHES": STOCK}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])


def partial_selections(build):
    """Each patch that can act on the scripted connector, alone and left out."""
    names = [
        patch.name
        for patch in CATALOGUE.patches
        if patch.area in ("scheduler", "worker") and patch.connector in (None, "MultiConnector")
        if assess(patch, build).state is State.APPLIED
    ]
    return [*names, *(f"{ALL},-{name}" for name in names)]


def scenarios_for(seeds):
    """It imports the engines' plugins, which changes vLLM for good."""
    from kv_patches.verify.harness.schedulers import variants
    from tests.ut.simulation import schedules

    each = list(variants().values())
    return {seed: schedules.scenario(seed, each[seed // 2 % len(each)], with_extras=True) for seed in seeds}


def _simulate(selection, scenarios):
    from kv_patches.verify.harness.simulation import Simulation

    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    results = {}
    for seed, scenario in scenarios.items():
        try:
            run = Simulation(scenario).run()
            results[seed] = {"preempts": run.preemptions > 0, "loaded": run.loaded, "steps": run.tick}
        except Exception as error:
            results[seed] = {"fault": str(error) if isinstance(error, Fault) else repr(error)}
    return results


def _in_a_fork(selection, scenarios):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_simulate, selection, scenarios).result()


def _main(seeds, every_selection):
    host.prepare(load_plugins=False)
    logging.disable(logging.ERROR)
    scenarios = scenarios_for(range(seeds))
    # The forks share what the first simulations import, and the engine's parsed source.
    _simulate(STOCK, dict(list(scenarios.items())[:12]))
    build = Build.installed()
    partial = partial_selections(build)
    gc.freeze()
    with mock.patch.object(Build, "installed", lambda: build):
        results = {
            selection: _in_a_fork(selection, scenarios) for selection in (STOCK, ALL, OBSERVE, BACKPORTS)
        }
        # Where stock fails, a selection that lacks some patch cannot do worse.
        served = [seed for seed, result in results[STOCK].items() if "fault" not in result]
        for turn, selection in enumerate(partial):
            own = served if every_selection else served[turn :: len(partial)]
            results[selection] = _in_a_fork(selection, {seed: scenarios[seed] for seed in own})
    print(_MARK + json.dumps(results))


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
