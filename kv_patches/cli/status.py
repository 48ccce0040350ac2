"""Show the installed engines, and what KV_PATCHES would do to each patch."""

import argparse
import importlib.metadata
import json
import os
from dataclasses import replace

from rich.text import Text

from kv_patches import VARIABLE, setting
from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import display
from kv_patches.runtime.assessment import Assessment, State, assess_all, refusal
from kv_patches.runtime.build import Build
from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.selection import ALL

PLUGIN = "kv_patches"
_STYLES = {State.APPLIED: "green", State.UNSUPPORTED: "yellow", State.INCOMPATIBLE: "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits 1 if start-up would be refused, or if KV_PATCHES is on and would have no effect."


def run(arguments: argparse.Namespace) -> int:
    build, value = Build.installed(), setting()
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
            if message := refusal(assessments, selection):
                problems.append(f"Start-up would be refused: {message}")
    if assessments is None:
        assessments = [_when_off(on) for on in assess_all(CATALOGUE, build, CATALOGUE.select(ALL))]

    if arguments.json:
        report = {
            "ok": not problems,
            "enabled": value is not None,
            "kv_patches": os.environ.get(VARIABLE),
            "engines": display.engine_versions(build),
            "patches": [_as_json(each) for each in assessments],
            "problems": problems,
        }
        print(json.dumps(report, indent=2))
    else:
        _show(build, value, assessments, problems)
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
        names = [name.strip() for name in allowed.split(",") if name.strip()]
        problems.append(
            f"VLLM_PLUGINS={allowed!r} leaves out {PLUGIN}, so the server would run unpatched. "
            f"Set VLLM_PLUGINS={','.join(dict.fromkeys([*names, PLUGIN]))}"
        )
    return problems


def _as_json(assessment: Assessment) -> dict[str, object]:
    patch = assessment.patch
    return {
        "name": patch.name,
        "engine": patch.engine.distribution,
        "state": assessment.state.value,
        "untested": assessment.untested,
        "reason": assessment.reason,
        "symptom": patch.symptom,
        "upstream": list(patch.upstream),
    }


def _show(build: Build, value: str | None, assessments: list[Assessment], problems: list[str]) -> None:
    out = display.console()
    if not build.versions:
        out.print(display.NO_ENGINE)
    else:
        out.print(display.engine_line(build))
        out.print("KV_PATCHES is off: a server runs unpatched." if value is None else f"KV_PATCHES={value!r}")
        out.print()
        width = max(len(each.patch.name) for each in assessments)
        for each in assessments:
            state = each.state.value + (" (untested)" if each.untested else "")
            label = (f"{state:<14}", _STYLES.get(each.state, "dim"))
            out.print(Text.assemble(f"{each.patch.name:<{width}}  ", label, " ", each.reason))
    for problem in problems:
        if problem != display.NO_ENGINE:
            out.print(f"\n{problem}", style="red")
