"""Runs the same seeds on stock and with every patch, each in a fork of one process that has the engine."""

import importlib.util
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import kv_patches
from kv_patches.verify import Fault
from kv_patches.verify.harness import host
from tests.ut.every_connector.table import installed_rows

STOCK, PATCHED, STRICT = "0", "all", "strict"
_MARK = "outcomes: "


def compare(seeds, *titles):
    """By selection, then by the title of a row or `STRICT`, then by seed."""
    command = [sys.executable, "-m", __name__, str(seeds), *titles]
    done = subprocess.run(command, env={**os.environ, "KV_PATCHES": STOCK}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])


def simulation(title, seed):
    from tests.ut.every_connector import rig, strict

    if title == STRICT:
        return strict.StrictSimulation(strict.scenario(seed))
    return rig.Run(installed_rows()[title], seed)


def _give_up(number, frame):
    raise TimeoutError("a call blocked")


def _outcome(title, seed):
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(120)
    run, outcome = None, {}
    try:
        run = simulation(title, seed)
        run.run()
    except Exception as error:
        outcome["fault"] = str(error) if isinstance(error, Fault) else traceback.format_exc(-3)
    signal.alarm(0)
    if run is None:
        return outcome
    return outcome | {
        "sessions": any(job.later_chunks for job in run.scenario.jobs),
        "errors": sorted(run.errors),
        "loaded": getattr(run, "loaded_tokens", 0),
        "preempted": run.preemptions,
        "failed": len(run.peer.failed),
        "aborted": sum(client.cut_short for client in run.clients),
    }


def _run(selection, titles, seeds):
    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    return {title: [_outcome(title, seed) for seed in range(seeds)] for title in titles}


def prepare():
    host.prepare(load_plugins=False)
    if importlib.util.find_spec("vllm_ascend"):
        importlib.import_module("vllm_ascend.patch.platform")
        importlib.import_module("vllm_ascend.distributed.kv_transfer").register_connector()


def _main(seeds, *titles):
    prepare()
    logging.disable(logging.ERROR)
    _run(STOCK, titles, 1)  # The forks share what this imports.
    results = {}
    for selection in (STOCK, PATCHED):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results[selection] = pool.submit(_run, selection, titles, int(seeds)).result()
    print(_MARK + json.dumps(results))


if __name__ == "__main__":
    _main(*sys.argv[1:])
