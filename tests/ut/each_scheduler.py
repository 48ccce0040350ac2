"""Runs seeded simulations on each scheduler of the installed engines.

It takes a process of its own, since importing vllm-ascend or vllm-omni changes vLLM for good.
"""

import importlib
import json
import logging
import sys

from kv_patches.verify import Fault
from kv_patches.verify.harness import host
from tests.ut.builds import python

_MARK = "reports: "


def run(module, count, patches="1", engine_first=False):
    """By scheduler: the `failures` by seed, and how many other runs were `preempting`.

    `module` names one whose `simulation(seed, variant)` makes a `Simulation`.
    """
    done = python("-m", __name__, module, str(count), str(engine_first), KV_PATCHES=patches)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])


def _main(module, count, engine_first):
    if engine_first == "True":
        host.prepare(load_plugins=False)
        importlib.import_module("vllm_ascend.patch.platform")
    host.prepare()
    from kv_patches.verify.harness.schedulers import variants

    logging.disable(logging.ERROR)
    simulation = importlib.import_module(module).simulation
    reports = {}
    for name, variant in variants().items():
        report = reports[name] = {"failures": {}, "preempting": 0}
        for seed in range(int(count)):
            try:
                report["preempting"] += simulation(seed, variant).run().preemptions > 0
            except Fault as fault:
                report["failures"][seed] = str(fault)
    print(_MARK + json.dumps(reports))


if __name__ == "__main__":
    _main(*sys.argv[1:])
