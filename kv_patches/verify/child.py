"""Runs reproductions with whatever KV_PATCHES says, and writes one JSON line for each.

    python -m kv_patches.verify.child RESULTS_FD NAME...

The engine is imported once. Each reproduction then runs in a fork, so that it can hang or crash
without harm to the next.
"""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from kv_patches.verify import Fault, NotApplicable
from kv_patches.verify.harness import host
from kv_patches.verify.outcome import Outcome, Result

TIME_LIMIT_S = 120


def _failure(error: Exception) -> Outcome:
    if isinstance(error, Fault):
        return Outcome(Result.FAULT, str(error))
    if isinstance(error, NotApplicable):
        return Outcome(Result.SKIPPED, str(error))
    traceback.print_exception(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome(Result.ERROR, f"could not run: {error!r} at {place.filename}:{place.lineno}")


def _report(reproduce: Callable[[], str], pipe: Connection) -> None:
    try:
        pipe.send(Outcome(Result.OK, reproduce()))
    except Exception as error:
        pipe.send(_failure(error))


def run(name: str) -> Outcome:
    try:
        module = importlib.import_module(f"kv_patches.verify.{name.replace('-', '_')}")
    except Exception as error:
        return _failure(error)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(target=_report, args=(module.reproduce, sender))
    fork.start()
    sender.close()
    try:
        if receiver.poll(TIME_LIMIT_S):
            return receiver.recv()
        return Outcome(Result.ERROR, f"did not end within {TIME_LIMIT_S} s")
    except EOFError:
        fork.join()
        return Outcome(Result.ERROR, f"its process died with exit code {fork.exitcode}")
    finally:
        fork.kill()
        fork.join()


def main(descriptor: str, *names: str) -> None:
    with open(int(descriptor), "w", buffering=1, encoding="utf-8") as results:
        host.prepare()
        os.chdir(tempfile.gettempdir())  # vllm-ascend 0.35's runner writes a file where it runs.
        for name in names:
            outcome = run(name)
            print(json.dumps([outcome.result, outcome.detail]), file=results)


if __name__ == "__main__":
    main(*sys.argv[1:])
