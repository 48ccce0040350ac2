"""Checks every published release from 0.18 as `KV_PATCHES=1 kv-patches status` would, from its Python files.

A release fails if start-up would be refused, or if a patch is unsupported there with no explanation.
"""

import argparse
import functools
import gc
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import requests
from packaging.version import Version

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.assessment import State, assess_all
from kv_patches.runtime.build import Build
from kv_patches.runtime.engines import ENGINES, VLLM, Engine, within
from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.selection import ALL
from kv_patches.runtime.source import Source
from tools import connectors, published, support

FIRST = ">=0.18"

Releases = dict[Engine, list[Version]]
Finding = tuple[str, State, tuple[str, ...]]
"""A patch's name, its state, and what is wrong with that."""


def fetch_all() -> Releases:
    addresses = published.indexes()
    wanted = {
        (engine, version): archives
        for engine in ENGINES
        for version, archives in sorted(published.releases(engine, addresses).items())
        if within(version, FIRST)
    }
    if missing := [release for release in wanted if not published.folder(*release).exists()]:
        print(f"Fetching the Python files of {len(missing)} releases into {published.FILES}", file=sys.stderr)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda release: published.fetch(release[0], release[1], wanted[release]), missing))
    return {engine: [version for its, version in wanted if its is engine] for engine in ENGINES}


def runs_on(version: Version, of_vllm: list[Version]) -> Version:
    """A plugin's release runs on the vllm of the same number, or else on the last before it."""
    number = Version(version.base_version)
    return max((each for each in of_vllm if each <= number), default=of_vllm[0])


def judge(value: str, versions: dict[Engine, Version]) -> list[Finding]:
    """The patches that KV_PATCHES=`value` selects, where these releases are installed together."""
    roots = {engine.package: published.folder(engine, v) / engine.package for engine, v in versions.items()}
    build = Build({engine: str(version) for engine, version in versions.items()}, Source(roots))
    findings: list[Finding] = []
    for each in assess_all(CATALOGUE, build, CATALOGUE.select(value)):
        wrong: tuple[str, ...] = ()
        if each.state is State.INCOMPATIBLE:
            wrong = tuple(map(str, each.drifts))
        elif each.state is State.UNSUPPORTED and not is_explained(
            each.patch.name, versions[each.patch.engine]
        ):
            wrong = (each.reason.removesuffix(f", and this is {build.describe(each.patch.engine)}"),)
        if each.state not in (State.NOT_INSTALLED, State.DISABLED):
            findings.append((each.patch.name, each.state, wrong))
    return findings


def is_explained(name: str, version: Version) -> bool:
    return any(name in gap.patches and within(version, gap.releases) for gap in support.GAPS)


def problems(engine: Engine, findings: dict[str, list[Finding]], known: set[str]) -> Iterator[str]:
    """One line for each, with its releases. Those in `known` are left out, and the others added to it."""
    each_once = dict.fromkeys(
        (name, state, wrong) for found in findings.values() for name, state, all_ in found for wrong in all_
    )
    for name, state, wrong in sorted(each_once):
        if (problem := f"{name} {wrong}") not in known:
            known.add(problem)
            row = {
                release: any(finding[:2] == (name, state) and wrong in finding[2] for finding in found)
                for release, found in findings.items()
            }
            yield f"{name} is {state.value} on {engine.distribution} {support.ranges(row, True)}: {wrong}"


def states(engine: Engine, findings: dict[str, list[Finding]]) -> Iterator[str]:
    cells = {(name, release): state for release, found in findings.items() for name, state, _ in found}
    for patch in CATALOGUE.patches:
        row = {release: cells.get((patch.name, release)) for release in findings}
        if patch.engine is engine and any(row.values()):
            spans = (f"{s.value} on {support.ranges(row, s)}" for s in State if s in row.values())
            yield f"{patch.name}: {'; '.join(spans)}"


def survey(releases: Releases, value: str, show_states: bool) -> bool:
    """Prints what it finds. True if every release passes."""
    listed = support.published()
    known: set[str] = set()
    # The collector would take two thirds of the time, in walking syntax trees that have no cycles.
    with ProcessPoolExecutor(initializer=gc.set_threshold, initargs=(10**6,)) as processes:
        for engine, versions in releases.items():
            builds = [{VLLM: runs_on(version, releases[VLLM]), engine: version} for version in versions]
            judged = processes.map(functools.partial(judge, value), builds)
            findings = dict(zip(map(str, versions), judged, strict=True))
            passed = sum(not any(wrong for *_, wrong in found) for found in findings.values())
            print(f"{engine.distribution} {versions[0]} to {versions[-1]}: {passed} of {len(versions)} pass")
            if new := [release for release in findings if release not in listed.get(engine, ())]:
                print(f"  New since the support table was written: {', '.join(new)}")
            for line in (
                *(states(engine, findings) if show_states else ()),
                *problems(engine, findings, known),
            ):
                print(f"  {line}", flush=True)
    return not known


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make survey", description=__doc__)
    parser.add_argument("patches", nargs="*", help="check only these patches or areas, and show their states")
    parser.add_argument("--offline", action="store_true", help="check the releases that were fetched before")
    parser.add_argument("--record", action="store_true", help="list the releases in the support table")
    arguments = parser.parse_args(argv)
    value = ",".join(arguments.patches) or ALL
    try:
        CATALOGUE.select(value)
    except StartupRefused as error:
        parser.error(str(error))
    try:
        releases = {e: sorted(published.cached(e)) for e in ENGINES} if arguments.offline else fetch_all()
    except requests.RequestException as error:
        sys.exit(
            f"The package index failed: {error}\nWith --offline, the releases fetched before are checked."
        )
    if absent := [engine.distribution for engine, versions in releases.items() if not versions]:
        sys.exit(f"No release of {', '.join(absent)} is in the {'cache' if arguments.offline else 'index'}.")
    passed = survey(releases, value, show_states=bool(arguments.patches))
    if arguments.record:
        support.record_published({engine: list(map(str, versions)) for engine, versions in releases.items()})
        connectors.record(releases, published.folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
