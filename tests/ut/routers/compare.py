"""Runs seeds on stock and with every patch, and says where patched does worse.

    python -m tests.ut.routers.compare 0 50                   seeds 0 to 49 of every route
    python -m tests.ut.routers.compare 7 8 "Dynamo, NIXL"     one seed of one route, with its schedule

A process cannot take a patch off, so this one imports the engine with the plugin off, and forks for each.
"""

import gc
import importlib.util
import json
import logging
import multiprocessing
import os
import subprocess
import sys

import kv_patches
from kv_patches.verify.harness import host

STOCK, PATCHED = "0", "1"
LUCK = {
    "repeated": "a decode leg comes again, and reads blocks that its first attempt has released",
    "crowded": "the decode pool has no room for every sample, and one that waits reads released blocks",
    "mixed": "the prompts of a list differ, and each reads the KV of the first",
    "outgrown": "the decode prompt is two or more tokens longer than the one that was prefilled",
}
"""Where a right answer from stock is no promise, so patched may compute the prompt instead."""
_FAILED = "error: the decode leg failed"
_MARK = "results: "


def results(seeds):
    """For each run's name, what stock did and what patched did."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, "--json", "0", str(seeds)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])


def is_owed(theirs, ours):
    """Whether stock has served a client by design."""
    return theirs["outcome"] == "right" and not LUCK.keys() & {*theirs["luck"], *ours["luck"]}


def complaints(stock, patched):
    if "death" in patched:
        yield patched["death"]
        return
    clients = patched["clients"]
    # Blocks that nobody will read can keep others out until their own hand-offs have expired too.
    may_wait = any(each["abandoned"] or "repeated" in each["luck"] for each in clients)
    for number, (theirs, ours) in enumerate(zip(stock["clients"], clients, strict=True)):
        may_fail = not is_owed(theirs, ours) and (may_wait or "outgrown" in ours["luck"])
        if ours["outcome"] not in ("right", "left") and not (may_fail and ours["outcome"] == _FAILED):
            yield f"client {number}: {ours['outcome']}, and on stock: {theirs['outcome']}"
        elif is_owed(theirs, ours) and ours["outcome"] == "right" and ours["computed"] > theirs["computed"]:
            yield (
                f"client {number}: {ours['loaded']} tokens are loaded and {ours['computed']} computed, "
                f"and on stock {theirs['loaded']} and {theirs['computed']}"
            )
    if patched["taken"]:
        yield f"{patched['taken']} blocks are taken for good"
    elif patched["needs_a_timeout"] and not may_wait:
        yield "a request or a block has to wait for a timeout"
    if not any(each["luck"] for each in clients):
        yield from patched["refusals"]


def _run(selection, plans):
    from tests.ut.routers import schedules

    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    return [schedules.run(plan) for plan in plans]


def _in_a_fork(selection, plans):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_run, (selection, plans))


def _main(arguments):
    as_json = arguments[0] == "--json"
    first, end, *routes = arguments[as_json:]
    os.environ["KV_PATCHES"] = STOCK
    host.prepare(load_plugins=False)
    if importlib.util.find_spec("vllm_ascend"):
        importlib.import_module("vllm_ascend.patch.platform")  # It must come before vLLM's schedulers.
    from tests.ut.routers import schedules

    for name in ("vllm", "vllm_ascend", "asyncio"):
        logging.getLogger(name).handlers[:] = [logging.NullHandler()]
    seeds = range(int(first), int(end))
    plans = [schedules.schedule(route, seed) for route in routes or schedules.ROUTES for seed in seeds]
    gc.freeze()
    runs = list(zip(plans, _in_a_fork(STOCK, plans), _in_a_fork(PATCHED, plans), strict=True))
    if as_json:
        print(_MARK + json.dumps({f"{plan.route}, seed {plan.seed}": both for plan, *both in runs}))
        return
    for plan, stock, patched in runs:
        if len(seeds) == 1:
            print(plan, f"stock: {stock}", f"patched: {patched}", sep="\n")
        for complaint in complaints(stock, patched):
            print(f"{plan.route}, seed {plan.seed}: {complaint}")


if __name__ == "__main__":
    _main(sys.argv[1:])
