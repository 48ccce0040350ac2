"""The `kv-patches` command. Each command's module has `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from kv_patches.cli import explain, plan, probe, status, verify
from kv_patches.runtime.build import version_of

COMMANDS = {"explain": explain, "status": status, "verify": verify, "probe": probe, "plan": plan}
INTERRUPTED, PIPE_CLOSED = 130, 141
"""The exit codes that a shell gives for SIGINT and SIGPIPE."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes both streams again as it exits, and would print that error.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            os.dup2(nowhere, stream.fileno())
        return PIPE_CLOSED


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(
        prog="kv-patches",
        description="Fixes for KV-transfer faults in vLLM, vllm-ascend and vllm-omni. "
        "KV_PATCHES=1 turns them on in a server.",
    )
    parser.add_argument("--version", action="version", version=f"kv-patches {version_of()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    return COMMANDS[arguments.command].run(arguments)
