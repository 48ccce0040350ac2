"""Runs the reproductions in two processes, one with patches off and one with them on."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from kv_patches import VARIABLE
from kv_patches.runtime.assessment import Assessment, State
from kv_patches.verify.outcome import Check, Outcome, Result

_RUNNABLE = (State.APPLIED, State.NOT_NEEDED, State.INCOMPATIBLE)


def check(assessments: list[Assessment], log: IO[bytes] | None = None) -> Iterator[Check]:
    """One check for each patch, as it ends. The engine's own output goes to `log`."""
    names = [each.patch.name for each in assessments if each.state in _RUNNABLE]
    applied = [each.patch.name for each in assessments if each.state is State.APPLIED]
    with contextlib.ExitStack() as stack:
        if names:
            off = stack.enter_context(_outcomes(names, "0", log))
            on = stack.enter_context(_outcomes(names, ",".join(applied), log))
        for each in assessments:
            yield Check(each, next(off), next(on)) if each.state in _RUNNABLE else Check(each)


@contextlib.contextmanager
def _outcomes(names: list[str], setting: str, log: IO[bytes] | None) -> Iterator[Iterator[Outcome]]:
    read_end, write_end = os.pipe()
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile() as output,
        open(read_end, encoding="utf-8") as results,
    ):
        child = subprocess.Popen(
            [sys.executable, "-m", "kv_patches.verify.child", str(write_end), *names],
            env={**os.environ, VARIABLE: setting, "TMPDIR": scratch},
            pass_fds=[write_end],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        os.close(write_end)
        try:
            yield _read(results, output)
        finally:
            # Its group has whatever a reproduction started and left behind.
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            if log:
                output.seek(0)
                log.write(output.read())


def _read(results: IO[str], output: IO[bytes]) -> Iterator[Outcome]:
    for line in results:
        result, detail = json.loads(line)
        yield Outcome(Result(result), detail)
    output.seek(0)
    last_words = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    while True:
        yield Outcome(Result.ERROR, f"the engine could not be loaded: {last_words}")
