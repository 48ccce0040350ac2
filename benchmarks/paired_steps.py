"""Times the steps of a control and a patched scheduler in turns, for the benchmarks that compare them.

The control has one patch on, which has no code in a step. Merely turning the package on moves a process's
memory, which is worth a percent or so either way, and the control has that too.

Each is built in a fork of this process, which must not have applied the patches. In one process, the
scheduler that was built second would be some 5% faster, since its objects lie closer together.
"""

import gc
import multiprocessing
import os
import statistics
from contextlib import closing, contextmanager

# Both sides have these modules, so that their heaps are more alike.
import kv_patches.catalogue
import kv_patches.runtime.activation
import kv_patches.scheduler.adapter
from kv_patches.runtime.reuse import VARIABLE as CHECKED

WARM_UP = 6
CONTROL = "scheduler.session-hashes"


def turn_on(selection="1"):
    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    return os.environ[CHECKED]


def in_a_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def serve(build, selection, checked, pipe):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    if selection:
        os.environ[CHECKED] = checked
        turn_on(selection)
    gc.disable()
    with closing(build()) as contender:
        while pipe.recv():
            contender.prepare()
            pipe.send(contender.step())


@contextmanager
def started(build, selection, checked):
    """Gives a function that runs one step, and returns its time."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=serve, args=(build, selection, checked, theirs)
    )
    process.start()
    theirs.close()
    try:
        yield lambda: ours.send(True) or ours.recv()
    finally:
        ours.send(False)
        process.join()


def one_pair(build, steps, first, second):
    with started(build, *first) as baseline, started(build, *second) as patched:
        times = [(baseline(), patched()) for _ in range(WARM_UP + steps)][WARM_UP:]
    return statistics.median(ours / theirs for theirs, ours in times), statistics.median(t for t, _ in times)


def measure(build, pairs, steps, selection="1", baseline=CONTROL):
    """For each pair, its ratio and the baseline's time. A baseline of None is stock."""
    # As in a server, only the first process reads the engine's source.
    sides = [(each, each and in_a_fork(turn_on, each)) for each in (baseline, selection)]
    return [one_pair(build, steps, *sides) for _ in range(pairs)]


def summary(samples):
    """The mean of the ratios, and a note on its precision and on the control's time."""
    ratios, times = zip(*samples, strict=True)
    error, control_ms = statistics.stdev(ratios) / len(ratios) ** 0.5, statistics.median(times) / 1e6
    note = f"the control takes {control_ms:.1f} ms, and the ratio's standard error is {error:.3f}"
    return statistics.mean(ratios), note
