"""Show the installed engines, and what KV_PATCHES would do to each patch."""

import argparse
import importlib.metadata
import json
import os
from collections import defaultdict
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from kv_patches import VARIABLE, setting
from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import display, effects, names
from kv_patches.runtime.assessment import Assessment, State, assess_all, refusal
from kv_patches.runtime.build import Build, version_of
from kv_patches.runtime.connectors import CONNECTORS
from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.selection import ALL

PLUGIN = "kv_patches"
_STYLES = {State.APPLIED: "green", State.UNSUPPORTED: "yellow", State.INCOMPATIBLE: "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names.add_argument(parser)
    parser.epilog = "Exits 1 if start-up would be refused, or if KV_PATCHES is on and would have no effect."


def run(arguments: argparse.Namespace) -> int:
    build, value = Build.installed(), setting()
    try:
        shown = names.select(arguments)
    except StartupRefused as error:
        display.console(stderr=True).print(str(error))
        return 2
    problems: list[str] = []
    assessments = None
    if value is not None:
        problems += _load_problems(build)
        try:
            selection = CATALOGUE.select(value)
        except StartupRefused as error:
            problems.append(f"Start-up would be refused: {error}")
        else:
            assessments = assess_all(CATALOGUE, build, selection)
            if message := refusal(assessments, selection, used=CONNECTORS):
                problems.append(f"Start-up would be refused: {message}")
    is_off = assessments is None
    assessments = assessments or assess_all(CATALOGUE, build, CATALOGUE.select(ALL))
    assessments = [each for each in assessments if shown.includes(each.patch)]

    if arguments.json:
        report = {
            "ok": not problems,
            "version": version_of(),
            "enabled": value is not None,
            "kv_patches": os.environ.get(VARIABLE),
            "engines": display.engine_versions(build),
            "patches": [_as_json(_when_off(each) if is_off else each) for each in assessments],
            "problems": problems,
        }
        print(json.dumps(report, indent=2))
    else:
        out = display.console()
        _show_setting(out, build, value)
        _show_patches(out, assessments, is_off)
        for problem in problems:
            if problem != display.NO_ENGINE:
                out.print(f"\n{problem}", style="red")
    return 1 if problems else 0


def _when_off(on: Assessment) -> Assessment:
    if on.state is State.NOT_INSTALLED:
        return on
    outlook = f"with KV_PATCHES=1 it would be {on.state.value}: {on.reason}"
    return replace(on, state=State.DISABLED, reason=outlook, untested=False)


def _load_problems(build: Build) -> list[str]:
    """What would keep the engine from calling the plugin. It would say nothing about any of these."""
    if not build.versions:
        return [display.NO_ENGINE]
    problems = []
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name=PLUGIN):
        problems.append("The plugin's entry point is not registered. Install the package with pip.")
    allowed = os.environ.get("VLLM_PLUGINS")
    # vLLM splits the list at commas, and does not forgive spaces or case.
    if allowed is not None and PLUGIN not in allowed.split(","):
        listed = [name.strip() for name in allowed.split(",") if name.strip()]
        problems.append(
            f"VLLM_PLUGINS={allowed!r} leaves out {PLUGIN}, so the server would run unpatched. "
            f"Set VLLM_PLUGINS={','.join(dict.fromkeys([*listed, PLUGIN]))}"
        )
    return problems


def _as_json(assessment: Assessment) -> dict[str, object]:
    patch = assessment.patch
    return {
        "name": patch.name,
        "engine": patch.engine.distribution,
        "connectors": list(patch.connectors),
        "side": patch.side.value,
        "state": assessment.state.value,
        "untested": assessment.untested,
        "reason": assessment.reason,
        "symptom": patch.symptom,
        "upstream": list(patch.upstream),
        "backport": patch.is_backport,
        "without_a_fault": effects.WITHOUT_A_FAULT[patch.name],
    }


def _show_setting(out: Console, build: Build, value: str | None) -> None:
    out.print(display.engine_line(build) if build.versions else display.NO_ENGINE)
    variable = "KV_PATCHES is off: a server runs unpatched." if value is None else f"KV_PATCHES={value!r}"
    out.print(f"kv-patches {version_of()}. {variable}")


def _show_patches(out: Console, assessments: list[Assessment], is_off: bool) -> None:
    groups: dict[str, list[Assessment]] = defaultdict(list)
    absent: dict[str, list[str]] = defaultdict(list)
    for each in sorted(assessments, key=lambda each: bool(each.patch.connectors)):
        if each.state is State.NOT_INSTALLED:
            absent[each.reason].append(each.patch.name)
        else:
            heading = ", ".join(each.patch.connectors) or "Any connector"
            groups[f"{heading} ({each.patch.engine.distribution})"].append(each)
    width = max((len(each.patch.name) for group in groups.values() for each in group), default=0)
    for heading, group in groups.items():
        out.print(f"\n{heading}", style="bold")
        for each in group:
            state = ("would be " if is_off and each.state is State.APPLIED else "") + each.state.value
            state += " (untested)" if each.untested else ""
            label = (f"{state:<{16 if is_off else 12}}", _STYLES.get(each.state, "dim"))
            out.print(Text.assemble(f"  {each.patch.name:<{width}}  ", label, "  ", each.patch.symptom))
            origin, effect = effects.origin(each.patch), effects.WITHOUT_A_FAULT[each.patch.name]
            notes = [f"{origin.capitalize()}. For a request with no fault: {effect}"]
            notes += [] if each.state is State.APPLIED else [f"({each.reason})"]
            for note in notes:
                out.print(Text(f"  {'':<{width}}  {note}", style="dim"))
    for reason, patches in absent.items():
        out.print(f"\n{reason}: {', '.join(patches)}", style="dim")
