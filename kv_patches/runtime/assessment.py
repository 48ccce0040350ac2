"""The state of each patch on a build, and whether start-up may go on."""

from dataclasses import dataclass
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
    """The hooks that this build needs."""
    drifts: tuple[Drift, ...] = ()


def assess(patch: Patch, build: Build, selected: bool = True) -> Assessment:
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
    return [assess(patch, build, selection.includes(patch)) for patch in catalogue.patches]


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
    rest = selection.without(*(each.patch.name for each in blocking))
    them = "it" if len(blocking) == 1 else "them"
    remedy = f"Install a kv-patches that supports this build, or start without {them}: KV_PATCHES={rest}"
    return "\n".join([*lines, remedy])
