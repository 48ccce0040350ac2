"""The `kv-patches` command. Each command's module has `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence

from kv_patches.cli import explain, plan, probe, status, verify
from kv_patches.runtime.build import version_of

COMMANDS = {"explain": explain, "status": status, "verify": verify, "probe": probe, "plan": plan}


def main(argv: Sequence[str] | None = None) -> int:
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
    try:
        return COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        return 130
