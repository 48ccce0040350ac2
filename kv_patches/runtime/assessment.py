"""The state of each patch on a build, and whether start-up may go on."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

from kv_patches.runtime import seams
from kv_patches.runtime.build import Build
from kv_patches.runtime.engines import within
from kv_patches.runtime.patch import Hook, Patch
from kv_patches.runtime.seams import Drift
from kv_patches.runtime.selection import Catalogue, Selection


class State(str, Enum):
    APPLIED = "applied"
    PENDING = "pending"
    NOT_NEEDED = "not needed"
    NOT_INSTALLED = "not installed"
    DISABLED = "disabled"
    UNSUPPORTED = "unsupported"
    INCOMPATIBLE = "incompatible"


@dataclass(frozen=True)
class Assessment:
    patch: Patch
    state: State
    reason: str
    untested: bool = False
    hooks: tuple[Hook, ...] = ()
    """The hooks that land on this build."""
    drifts: tuple[Drift, ...] = ()
    needed_by: tuple[str, ...] = ()
    """The applied patches that need its rule, directly or through another patch."""


def assess(patch: Patch, build: Build, selected: bool = True) -> Assessment:
    """The patch by itself. `assess_all` adds what patches need of each other."""
    if patch.engine not in build.versions:
        return Assessment(patch, State.NOT_INSTALLED, f"{patch.engine.distribution} is not installed")
    if not selected:
        return Assessment(patch, State.DISABLED, "left out by KV_PATCHES")
    for reason, sign in patch.not_needed.items():
        if sign.holds(build):
            return Assessment(patch, State.NOT_NEEDED, reason)

    engine, version = build.describe(patch.engine), build.release(patch.engine)
    reasons = [reason for reason, sign in patch.unsupported.items() if sign.holds(build)]
    if version is not None and not within(version, patch.offered):
        reasons.append(f"offered on {patch.engine.distribution}{patch.offered}, and this is {engine}")
    if reasons:
        fallback = tuple(hook for hook in patch.fallback if not _drifts(hook, build))
        return Assessment(patch, State.UNSUPPORTED, reasons[0], hooks=fallback)

    hooks = tuple(hook for hook in patch.hooks if hook.when.holds(build))
    if drifts := tuple(drift for hook in hooks for drift in _drifts(hook, build)):
        reason = f"on {engine}, " + "; ".join(map(str, drifts))
        return Assessment(patch, State.INCOMPATIBLE, reason, drifts=drifts)
    untested = version is None or version.public not in patch.tested
    return Assessment(patch, State.APPLIED, f"{engine} needs it", untested, hooks)


def _drifts(hook: Hook, build: Build) -> list[Drift]:
    if not build.source.exists(hook.module):
        return [Drift(f"the module {hook.module}", None)]
    return [drift for seam in hook.seams if (drift := seams.drift(seam, hook.module, build.source))]


def assess_all(catalogue: Catalogue, build: Build, selection: Selection) -> list[Assessment]:
    """A patch runs with the rules that it needs, or not at all. A left-out one stays `disabled`."""
    if_selected = functools.cache(lambda name: assess(catalogue[name], build))
    found = {
        patch.name: if_selected(patch.name) if selection.includes(patch) else assess(patch, build, False)
        for patch in catalogue.patches
    }
    needed_by: dict[str, list[str]] = {}
    for name in [name for name, each in found.items() if each.state is State.APPLIED]:
        needs = _needs(catalogue[name], if_selected)
        if drifted := [each for each in needs if each.state is State.INCOMPATIBLE]:
            reason = "; ".join(f"it needs {each.patch.name}, and {each.reason}" for each in drifted)
            drifts = tuple(drift for each in drifted for drift in each.drifts)
            found[name] = Assessment(catalogue[name], State.INCOMPATIBLE, reason, drifts=drifts)
            continue
        brought = [each for each in map(if_selected, catalogue[name].brings) if each not in needs]
        for each in (*needs, *brought):
            needed_by.setdefault(each.patch.name, []).append(name)
    for name, others in needed_by.items():
        found[name] = replace(if_selected(name), needed_by=tuple(others))
        if not selection.includes(catalogue[name]):
            reason = f"left out by KV_PATCHES, but its rule still runs: it is needed by {', '.join(others)}"
            found[name] = replace(found[name], state=State.DISABLED, reason=reason)
    return list(found.values())


def _needs(patch: Patch, if_selected: Callable[[str], Assessment]) -> list[Assessment]:
    """What `patch` needs on this build, directly or not. A patch that has no work here needs nothing."""
    names, needs = list(dict.fromkeys((patch.name, *patch.needs))), []
    for name in itertools.islice(names, 1, None):  # It grows as it is read.
        each = if_selected(name)
        if each.state in (State.APPLIED, State.INCOMPATIBLE):
            needs.append(each)
            names += [other for other in dict.fromkeys(each.patch.needs) if other not in names]
    return needs


def refusal(assessments: list[Assessment], selection: Selection) -> str | None:
    """Why start-up must stop, with the remedy. None if it may go on."""
    blocking = [
        each
        for each in assessments
        if each.state is State.INCOMPATIBLE
        or (each.state is State.UNSUPPORTED and selection.names(each.patch))
    ]
    if not blocking:
        return None
    lines = [f"{each.patch.name} is {each.state.value}: {each.reason}." for each in blocking]
    lines += [
        f"{each.patch.name} is needed by {', '.join(each.needed_by)}." for each in blocking if each.needed_by
    ]
    names = dict.fromkeys(name for each in blocking for name in (each.patch.name, *each.needed_by))
    rest = selection.without(*names)
    them = "it" if len(names) == 1 else "them"
    remedy = f"Install a kv-patches that supports this build, or start without {them}: KV_PATCHES={rest}"
    return "\n".join([*lines, remedy])
