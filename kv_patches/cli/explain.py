"""Find the known faults in a server's log, with the cause of each and the patch for it."""

import argparse
import json
import os
import sys
import zlib
from typing import TypedDict

from rich.console import Console
from rich.progress import DownloadColumn, Progress, SpinnerColumn

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import display
from kv_patches.cli.logs import text
from kv_patches.cli.logs.origin import Facts
from kv_patches.cli.logs.search import Finding, Search
from kv_patches.runtime import VLLM, Patch, Side


class Explanation(TypedDict):
    log: str
    line: int
    count: int
    text: str
    symptom: str
    cause: str
    engine: str
    connectors: list[str]
    patch: str | None
    side: str | None
    applied: bool
    advice: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", metavar="LOG", help="a file, or - for standard input")
    parser.epilog = "Needs no engine. Exits 0 whatever it finds, and 2 if a log could not be read."


def run(arguments: argparse.Namespace) -> int:
    faults: list[Explanation] = []
    problems = []
    for path in arguments.logs:
        search, name = Search(CATALOGUE), display.printable(path)
        try:
            _read(path, search)
        except (OSError, EOFError, zlib.error) as error:
            problems.append(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.")
        faults += [_explain(name, finding, search.facts) for finding in search.findings()]
    if arguments.json:
        print(json.dumps({"faults": faults, "problems": problems}, indent=2))
    else:
        _show(display.console(), faults, is_whole=not problems)
        for problem in problems:
            display.console(stderr=True).print(problem, style="red")
    return 2 if problems else 0


def _read(path: str, search: Search) -> None:
    err, is_input = display.console(stderr=True), path == "-"
    with (
        open(
            sys.stdin.fileno() if is_input else os.path.expanduser(path), "rb", closefd=not is_input
        ) as file,
        Progress(
            SpinnerColumn(), DownloadColumn(), console=err, transient=True, disable=not err.is_terminal
        ) as bar,
    ):
        task = bar.add_task("", total=None)
        for chunk in text.chunks(file):
            search.feed(chunk)
            bar.advance(task, len(chunk))
    if not bar.tasks[0].completed:
        err.print(f"{'Standard input' if is_input else display.printable(path)} is empty.", style="yellow")


def _explain(log: str, finding: Finding, facts: Facts) -> Explanation:
    fault, message = finding.known.fault, finding.known.message
    patch, side = None, None
    if isinstance(fault, Patch):
        patch, side = fault.name, message.side or fault.side
        advice = _advice(fault, facts)
    else:
        advice = fault.advice
    return Explanation(
        log=log,
        line=finding.line,
        count=finding.count,
        text=finding.text,
        symptom=fault.symptom,
        cause=finding.known.cause,
        engine=fault.engine.distribution,
        connectors=[each.name for each in finding.known.connectors],
        patch=patch,
        side=side.value if side else None,
        applied=patch in facts.applied,
        advice=advice,
    )


def _advice(patch: Patch, facts: Facts) -> str:
    if patch.name in facts.applied:
        return (
            "This log's server has the patch. If the fix belongs on another server, check that one. "
            "Otherwise the line shows an event that the patch handles, or has another cause"
        )
    if patch.engine is VLLM and facts.release in set(VLLM.releases) - set(patch.tested):
        return (
            f"This log is from vllm {facts.release}, which does not take the patch. "
            "Unless a peer runs another release, the line has another cause"
        )
    return (
        f"`kv-patches verify {patch.name}` shows whether that build has the fault, and KV_PATCHES=1 fixes it"
    )


def _show(out: Console, faults: list[Explanation], is_whole: bool) -> None:
    for each in faults:
        times = f" ({each['count']:,} times)" if each["count"] > 1 else ""
        out.print(f"{each['log']}:{each['line']}: {each['text']}{times}", style="bold")
        where = f"{' or '.join(each['connectors']) or 'any connector'}, {each['engine']}"
        out.print(f"  Fault: {each['symptom'].rstrip('.')} ({where}).")
        out.print(f"  Cause: {each['cause'].rstrip('.')}.")
        if each["patch"]:
            out.print(f"  Patch: {each['patch']}, on {Side(each['side']).words}.", style="green")
        else:
            out.print("  Patch: none. This fault is known and unfixed.", style="yellow")
        out.print(f"  Next:  {each['advice'].rstrip('.')}.\n")
    if not faults and is_whole:
        out.print(
            "No known fault is in the log. Many faults log nothing, or log on the other server.\n"
            "`kv-patches verify` finds those in a build, and `kv-patches probe` in a running pair."
        )
