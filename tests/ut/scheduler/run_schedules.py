"""Prints, for each scheduler, the schedules that fail: `python -m ... COUNT [--engine-first]`."""

import importlib
import json
import logging
import sys

from kv_patches.verify.harness import host


def main(count, engine_first):
    host.prepare(load_plugins=not engine_first)
    if engine_first:
        importlib.import_module("vllm_ascend.patch.platform")
        host.prepare()
    from kv_patches.verify.harness.schedulers import variants
    from tests.ut.scheduler.schedules import random_scenario, run_all

    logging.disable(logging.WARNING)
    reports = {}
    for name, variant in variants().items():
        failures, preempting = run_all(random_scenario(seed, variant) for seed in range(count))
        reports[name] = {"failures": failures, "preempting": preempting}
    print(json.dumps(reports))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--engine-first" in sys.argv)
