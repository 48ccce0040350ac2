"""Find the known errors in a server's log, with the cause of each and what to do about it."""

import argparse
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence

from rich.progress import DownloadColumn, Progress, SpinnerColumn

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import display
from kv_patches.cli.logs import text
from kv_patches.cli.logs.diagnosis import Diagnosis
from kv_patches.cli.logs.outages import OUTAGES
from kv_patches.cli.logs.own_lines import OWN_LINES
from kv_patches.cli.logs.search import Search
from kv_patches.cli.logs.setup_errors import SETUP_ERRORS
from kv_patches.cli.logs.summary import Summary
from kv_patches.cli.logs.unfixed import UNFIXED
from kv_patches.runtime import Patch

KNOWN: tuple[Patch | Diagnosis, ...] = (*CATALOGUE.patches, *UNFIXED, *SETUP_ERRORS, *OUTAGES, *OWN_LINES)
PASTED = "(pasted)"

_LIKE_A_PATH = re.compile(r"\S*|[/~.].*|[^:\n]*(\.[a-z]\w{0,4}(\.\d+)?|/)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="a file, a folder, a line in quotes, or - for standard input"
    )
    parser.epilog = "Needs no engine. Exits 0 whatever it finds, and 2 if a log could not be read."


def run(arguments: argparse.Namespace) -> int:
    summary = Summary()
    # The shell has cut a line that was pasted without quotes into words.
    is_one_line = not any(map(_exists, arguments.logs)) and all(" " not in each for each in arguments.logs)
    joined = _pasted(" ".join(arguments.logs)) if is_one_line else None
    if joined and joined.findings():
        summary.add(PASTED, joined)
    else:
        for argument in arguments.logs:
            _add(argument, summary)
    if arguments.json:
        print(json.dumps(vars(summary), indent=2))
    else:
        summary.show(display.console())
        for problem in summary.problems:
            display.console(stderr=True).print(problem, style="red")
    return 2 if summary.problems else 0


def _add(argument: str, summary: Summary) -> None:
    if not _exists(argument):
        search = _pasted(argument)
        if search.findings() or not _LIKE_A_PATH.fullmatch(argument):
            return summary.add(PASTED, search)
    paths: Sequence[str] = [argument]
    if argument != "-" and os.path.isdir(folder := os.path.expanduser(argument)):
        paths = list(_files_in(folder, summary))
        if not paths:
            summary.cannot_read(argument, "the folder has no files")
    for path in paths:
        search = Search(KNOWN)
        try:
            _read(path, search)
        except (OSError, EOFError, zlib.error) as error:
            summary.cannot_read(path, getattr(error, "strerror", None) or str(error))
        summary.add(display.printable(path), search)
    return None


def _exists(argument: str) -> bool:
    return argument == "-" or os.path.lexists(os.path.expanduser(argument))


def _pasted(line: str) -> Search:
    search = Search(KNOWN)
    search.feed(text.as_written(os.fsencode(line)))
    return search


def _files_in(folder: str, summary: Summary) -> Iterator[str]:
    """At any depth. It leaves out what is hidden, and pipes and devices, which may never end."""
    for parent, folders, names in os.walk(
        folder, onerror=lambda error: summary.cannot_read(error.filename, str(error.strerror))
    ):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.join(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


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
