"""The support table: what `kv-patches verify` showed for each patch on each release of the matrix."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.engines import ENGINES, Engine
from tools.environments import ROOT, environment_name

PAGE = ROOT / "docs/support.md"
FIXED, NOT_NEEDED, UNSUPPORTED, NOT_RUN = "fixed", "not needed", "unsupported", "not run"
INTRODUCTION = """\
# Support table

`make matrix` writes this page from what `kv-patches verify` shows on each release, with all patches on.
A range stands for the releases of the matrix within it.

- Fixed: the fault shows with patches off, and not with them on. For `omni.standalone` it means that the
  feature works, and for `omni.spinning-sender` that the speed-up does.
- Not needed: the release has the fix, or never had the fault.
- Unsupported: the patch is not offered on that release.

vllm-ascend and vllm-omni also get the patches of the vllm that they run on. Any other release or
build gets the patches that its code needs, marked *untested*.

`make survey` checks the source of every published release from 0.18: each must start with `KV_PATCHES=1`, and
have no unsupported patch but these.
"""
_COLUMNS = (FIXED, NOT_NEEDED, UNSUPPORTED)
_RELEASES = "The matrix has "
_PUBLISHED = "Published when this page was written: "


@dataclass(frozen=True)
class Gap:
    """Patches that some published releases from 0.18 do not get."""

    patches: tuple[str, ...]
    releases: str
    """Of the patches' engine, such as "<0.26"."""
    reason: str


GAPS = (
    Gap(("worker.ascend-mamba-prompts",), "<0.22", "their vLLM does not tell a connector of a new request"),
    Gap(
        ("dcp.block-mapping", "dcp.tp-mapping"),
        ">=0.21,<0.23",
        "these two candidates' receiving threads map blocks themselves, in a form that no stable release has",
    ),
    Gap(
        ("omni.standalone",),
        "<0.26",
        "the engine starts its stages, and passes whole payloads between them, in other ways",
    ),
)

Report = dict[str, Any]
Cells = dict[tuple[str, str], str]
"""By patch name and release."""

ENVIRONMENTS = {
    environment_name(f"{engine.distribution} {release}"): (engine, release)
    for engine in ENGINES
    for release in engine.releases
}


def verify(environment: Path, *names: str, ahead: Path | None = None) -> Report:
    """Its progress goes to the terminal. Packages in `ahead` hide the installed ones."""
    command = [f"{ROOT}/tools/loopback", f"{environment}/bin/kv-patches", "verify", "--json", *names]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(str(path) for path in (ahead, ROOT) if path)}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=False).stdout)


def cell(patch: Report) -> str | None:
    """None where the patch's declaration and its reproduction disagree."""
    state, verdict = patch["state"], patch["verdict"]
    if state == "applied" and verdict == "fixed":
        return FIXED
    if state == "not needed" and verdict in ("not needed", "not checked"):
        return NOT_NEEDED
    return UNSUPPORTED if state == "unsupported" else None


def problems(report: Report) -> list[str]:
    return [
        f"{patch['name']} is {patch['state']} ({patch['reason']}), but its verdict is: {patch['verdict']}"
        for patch in report["patches"]
        if patch["state"] != "not installed" and cell(patch) is None
    ]


def read() -> Cells:
    cells: Cells = {}
    releases: list[str] = []
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        if line.startswith(_RELEASES):
            releases = line.removeprefix(_RELEASES).rstrip(".").split(", ")
        elif line.startswith("| `"):
            name, *columns = (text.strip(" `") for text in line.strip("|").split("|"))
            for value, ranges in zip(_COLUMNS, columns, strict=True):
                for ends in (text.split(" to ") for text in ranges.split(", ") if text):
                    span = releases[releases.index(ends[0]) : releases.index(ends[-1]) + 1]
                    cells |= {(name, release): value for release in span}
    return cells


def published() -> dict[Engine, list[str]]:
    """The releases that the index had when the page was written."""
    sections = PAGE.read_text(encoding="utf-8").split("\n## ")
    return {
        engine: line.removeprefix(_PUBLISHED).rstrip(".").split(", ")
        for title, *lines in map(str.splitlines, sections)
        for engine in ENGINES
        for line in lines
        if title == engine.distribution and line.startswith(_PUBLISHED)
    }


def record_published(releases: dict[Engine, list[str]]) -> None:
    PAGE.write_text(render(read(), releases), encoding="utf-8")


def record(environment: str, report: Report) -> None:
    """Rewrites what the page says of one release, if the matrix lists it."""
    if environment in ENVIRONMENTS:
        engine, release = ENVIRONMENTS[environment]
        own = (patch for patch in report["patches"] if CATALOGUE[patch["name"]].engine is engine)
        cells = read() | {(patch["name"], release): cell(patch) or NOT_RUN for patch in own}
        PAGE.write_text(render(cells), encoding="utf-8")


def render(cells: Cells, releases: dict[Engine, list[str]] | None = None) -> str:
    releases = releases or published()
    gaps = (
        f"- {', '.join(f'`{n}`' for n in gap.patches)} on `{gap.releases}`: {gap.reason}." for gap in GAPS
    )
    tables = (line for engine in ENGINES for line in _table(engine, cells, releases.get(engine)))
    return "\n".join([INTRODUCTION, *gaps, "", *tables])


def _table(engine: Engine, cells: Cells, releases: list[str] | None) -> Iterator[str]:
    yield f"## {engine.distribution}\n\n{_RELEASES}{', '.join(engine.releases)}.\n"
    yield f"| Patch | {' | '.join(column.capitalize() for column in _COLUMNS)} |"
    yield "| --- " * (1 + len(_COLUMNS)) + "|"
    for patch in CATALOGUE.patches:
        if patch.engine is engine:
            row = {release: cells.get((patch.name, release)) for release in engine.releases}
            yield f"| `{patch.name}` | {' | '.join(ranges(row, column) for column in _COLUMNS)} |"
    yield f"\n{_PUBLISHED}{', '.join(releases)}.\n" if releases else ""


def ranges(row: Mapping[str, object], wanted: object) -> str:
    """The releases at which `row` has the value `wanted`, as in "0.18.0 to 0.23.0, 0.26.0"."""
    spans = (list(span) for value, span in groupby(row, row.get) if value == wanted)
    return ", ".join(span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans)
