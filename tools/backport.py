"""On a release or an engine checkout: is each fault there, do the seams fit, and does the fix work?

The report ends with what upstream has done about the faults that are there.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.table import Table

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli.display import console
from kv_patches.runtime.engines import ENGINES, Engine
from tools import cures, support
from tools.environments import declare_version, environment_name, set_up, site_packages
from tools.support import Report

NO_VERSION = "0.1.dev1"
# What a build adds to a checkout.
BUILT = ("**/*.so", "_version.py", "_build_info.py", "vllm_flash_attn/**/*.py", "third_party/**/*.py")


def engine_of(checkout: Path) -> Engine:
    for engine in reversed(ENGINES):
        if (checkout / engine.package / "__init__.py").is_file():
            return engine
    sys.exit(
        f"{checkout} is not the root of an engine checkout: it has no vllm, vllm_ascend or vllm_omni package."
    )


def last_release(checkout: Path) -> str | None:
    """From a source distribution's metadata, or else the nearest git tag."""
    if (checkout / "PKG-INFO").is_file():
        text = (checkout / "PKG-INFO").read_text(encoding="utf-8").partition("\nVersion:")[2]
    else:
        describe = ["git", "-C", str(checkout), "describe", "--tags", "--abbrev=0"]
        text = subprocess.run(describe, capture_output=True, text=True, check=False).stdout
    match = re.match(r"\s*v?(\d+(\.\d+)+(rc\d+)?)", text)
    return match[1] if match else None


def lay_over(checkout: Path, engine: Engine, environment: Path, overlay: Path) -> None:
    """Links the checkout's package into `overlay`, with the built files of the installed one."""
    package, installed = overlay / engine.package, site_packages(environment) / engine.package
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(checkout.resolve() / engine.package, package, copy_function=os.symlink, ignore=skip)
    for file in (file for pattern in BUILT for file in installed.glob(pattern)):
        link = package / file.relative_to(installed)
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    declare_version(overlay, engine.package, last_release(checkout) or NO_VERSION)


def examine(environment: Path, overlay: Path) -> list[Report]:
    patches = {patch["name"]: patch for patch in support.verify(environment, ahead=overlay)["patches"]}
    # A build with no version is offered every patch, which shows whether it could be offered here.
    if unoffered := [name for name, patch in patches.items() if patch["state"] == "unsupported"]:
        for name in unoffered:
            declare_version(overlay, CATALOGUE[name].engine.package, NO_VERSION)
        for patch in support.verify(environment, *unoffered, ahead=overlay)["patches"]:
            patches[patch["name"]] = {**patch, "unoffered": True}
    return [patch for patch in patches.values() if patch["state"] != "not installed"]


def findings(patch: Report) -> tuple[str, str, str, str]:
    """The fault, the seams, the fix, and what is left to do."""
    state = patch["state"]
    if state == "unsupported":
        return "unknown", "moved", "-", patch["reason"]
    fault = {"fault": "there", "ok": "absent"}.get(patch["off"]["result"], "unknown")
    seams = {"applied": "fit", "incompatible": "moved"}.get(state, "-")
    fix = {"fixed": "works", "fault remains": "fails"}.get(patch["verdict"], "unknown")
    if state == "incompatible":
        drifts = (f"was {seam['expected']}\nnow {seam['found'] or 'missing'}" for seam in patch["seams"])
        return fault, seams, "-", "\n".join(drifts)
    if state == "not needed":
        return fault, seams, "-", f"a sign holds wrongly: {patch['reason']}" if fault == "there" else ""
    if fault == "absent" and fix != "fails":
        return fault, seams, "-", "add a sign to `not_needed`"
    if fix == "works":
        return fault, seams, fix, "widen `offered`" if patch.get("unoffered") else ""
    return fault, seams, fix, patch["on"]["detail"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make backport", description=__doc__)
    parser.add_argument(
        "target", help="a release (0.21.0, ascend-0.28.0rc1, omni-0.26.0), or a checkout's path"
    )
    parser.add_argument(
        "--base", help="the release whose dependencies a checkout gets (default: its last tag)"
    )
    arguments = parser.parse_args(argv)
    checkout = Path(arguments.target).expanduser()
    with tempfile.TemporaryDirectory() as name:
        if arguments.target.strip() and (checkout.is_dir() or os.sep in arguments.target):
            engine = engine_of(checkout)
            if not (arguments.base or last_release(checkout)):
                parser.error(f"{checkout} has no release tag. Name the nearest release, as in BASE=0.26.0")
            base = environment_name(arguments.base or str(last_release(checkout))).partition("-")[2]
            environment = set_up(environment_name(f"{engine.distribution} {base}"))
            lay_over(checkout, engine, environment, Path(name))
        else:
            environment = set_up(environment_name(arguments.target))
        rows = {patch["name"]: findings(patch) for patch in examine(environment, Path(name))}

    table = Table("Patch", "Fault", "Seams", "Fix", box=None)
    for patch, row in rows.items():
        table.add_row(patch, *row[:3])
    out = console()
    out.print(table)
    to_do = {patch: row[3] for patch, row in rows.items() if row[3]}
    for patch, work in to_do.items():
        out.print(f"\n{patch}:\n  " + work.replace("\n", "\n  "))
    out.print(f"\n{len(to_do)} of {len(rows)} patches need work.")
    for line in cures.report([CATALOGUE[patch] for patch, row in rows.items() if row[0] == "there"]):
        out.print(line)
    return 1 if to_do else 0


if __name__ == "__main__":
    sys.exit(main())
