"""Reproduce each fault on the installed engine, with patches off and then on."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict

from rich.text import Text

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import display, names
from kv_patches.runtime.assessment import Assessment, State, assess_all
from kv_patches.runtime.build import Build, version_of
from kv_patches.runtime.errors import StartupRefused
from kv_patches.verify import runner
from kv_patches.verify.outcome import Check, Verdict

_STYLES = {Verdict.FIXED: "bold green", Verdict.REMAINS: "bold red", Verdict.ERROR: "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names.add_argument(parser)
    parser.add_argument("--verbose", action="store_true", help="print the engine's own log at the end")
    parser.epilog = (
        "Needs no accelerator, model or network. Exits 1 if a fault remains or nothing was checked."
    )


def run(arguments: argparse.Namespace) -> int:
    build = Build.installed()
    try:
        selection = names.select(arguments)
    except StartupRefused as error:
        display.console(stderr=True).print(str(error))
        return 2
    assessments = assess_all(CATALOGUE, build, selection)
    named = [each for each in assessments if selection.includes(each.patch)]
    checks = _run_checks(build, named, arguments) if build.versions else list(map(Check, named))

    checked = any(check.verdict is not Verdict.NOT_CHECKED for check in checks)
    ok = checked and not any(check.failed for check in checks)
    verdicts = [check.verdict.value if arguments.json else check.words for check in checks]
    summary = _summary(checks, verdicts, checked) if build.versions else display.NO_ENGINE
    if arguments.json:
        report = {
            "ok": ok,
            "version": version_of(),
            "summary": summary,
            "engines": display.engine_versions(build),
            "patches": [_as_json(check) for check in checks],
        }
        print(json.dumps(report, indent=2))
    else:
        display.console().print(summary, style="green" if ok else "red")
    return 0 if ok else 1


def _run_checks(build: Build, assessments: list[Assessment], arguments: argparse.Namespace) -> list[Check]:
    # With --json, standard output holds the report alone.
    out = display.console(stderr=arguments.json)
    out.print(display.engine_line(build))
    out.print("Loading the engine twice, with patches off and on...\n")
    total = sum(each.state is not State.NOT_INSTALLED for each in assessments)
    checks, done = [], 0
    with out.status("running"):
        for check in runner.check(assessments, sys.stderr.buffer if arguments.verbose else None):
            checks.append(check)
            if check.assessment.state is not State.NOT_INSTALLED:
                done += 1
                out.print(_describe(check, f"[{done}/{total}]"))
    return checks


def _describe(check: Check, progress: str) -> Text:
    assessment = check.assessment
    verdict = (check.words, _STYLES.get(check.verdict, "dim"))
    text = Text.assemble(f"{progress} {assessment.patch.name}: ", verdict, "\n")
    if assessment.state is not State.APPLIED:
        text.append(f"    {assessment.state.value}: {assessment.reason}\n")
    elif assessment.patch.needs:
        text.append(f"    with the rules that it needs: {', '.join(assessment.patch.needs)}\n")
    if check.off and check.on and check.verdict is not Verdict.NOT_CHECKED:
        text.append(f"    patches off: {check.off.detail}\n    patches on:  {check.on.detail}\n")
    elif check.on:
        text.append(f"    {check.on.detail}\n")
    return text


def _summary(checks: list[Check], verdicts: list[str], checked: bool) -> str:
    labels = Counter(
        check.assessment.state.value if check.off is None else verdict
        for check, verdict in zip(checks, verdicts, strict=True)
    )
    counts = ", ".join(f"{count} {label}" for label, count in labels.items())
    return f"{counts}." if checked else f"Nothing could be checked ({counts or 'no patch is selected'})."


def _as_json(check: Check) -> dict[str, object]:
    assessment = check.assessment
    return {
        "name": assessment.patch.name,
        "state": assessment.state.value,
        "reason": assessment.reason,
        "verdict": check.verdict.value,
        "off": check.off and asdict(check.off),
        "on": check.on and asdict(check.on),
        "seams": [asdict(drift) for drift in assessment.drifts],
    }
