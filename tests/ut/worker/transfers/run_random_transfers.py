"""Prints the seeds that fail on each installed scheduler: `python -m ... COUNT`, in all."""

import importlib.util
import json
import logging
import random
import sys
from dataclasses import replace

from kv_patches.verify import Fault
from kv_patches.verify.harness import host
from kv_patches.worker.transfers.ascend_deferred_free import MODULE as PROFILING_CHUNK


def main(count):
    host.prepare()
    from kv_patches.verify.harness.schedulers import variants
    from kv_patches.verify.harness.transfer_simulation import TransferSimulation
    from tests.ut.worker.transfers.random_transfers import scenario

    logging.disable(logging.ERROR)
    schedulers = variants()
    if "vllm-ascend profiling-chunk" in schedulers and not importlib.util.find_spec(PROFILING_CHUNK):
        del schedulers["vllm-ascend profiling-chunk"]
    failures = {name: {} for name in schedulers}
    for name, variant in schedulers.items():
        for seed in range(count // len(schedulers)):
            case = scenario(random.Random(seed)).on(variant)
            if "batch-job-aware" in name:
                # Up to 0.28 its queue still hands out a head that was aborted, with or without transfers.
                case = replace(case, jobs=tuple(replace(job, aborts=None) for job in case.jobs))
            try:
                TransferSimulation(case).run()
            except Fault as fault:
                failures[name][seed] = str(fault)
    print(json.dumps(failures))


if __name__ == "__main__":
    main(int(sys.argv[1]))
