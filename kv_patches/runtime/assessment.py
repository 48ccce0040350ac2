"""The state of each patch on a build, and whether start-up may go on."""

import functools
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from enum import Enum

from kv_patches.runtime import connectors, in_use, seams
from kv_patches.runtime.build import Build
from kv_patches.runtime.connectors import KnownConnector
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
    stops: tuple[KnownConnector, ...] = ()
    """If it is incompatible: only a server that uses one of these cannot start. With none, no server can."""

    @property
    def is_in_effect(self) -> bool:
        """Whether its hooks run in a server that is allowed to start."""
        return self.state is State.APPLIED or (self.state is State.INCOMPATIBLE and bool(self.hooks))


def assess(patch: Patch, build: Build, selected: bool = True) -> Assessment:
    """The state of one patch alone. `assess_all` adds what patches need of each other."""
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
    untested = version is None or version.public not in patch.tested
    applied = Assessment(patch, State.APPLIED, f"{engine} needs it", untested, hooks)
    drifted = {hook: found for hook in hooks if (found := _drifts(hook, build))}
    if not drifted:
        return applied
    drifts = tuple(itertools.chain(*drifted.values()))
    reason = f"on {engine}, " + "; ".join(map(str, drifts))
    return replace(incompatible(applied, drifted, reason, build), drifts=drifts)


def incompatible(applied: Assessment, broken: Collection[Hook], reason: str, build: Build) -> Assessment:
    """Marks a patch with `broken` hooks as incompatible, and works out which servers that stops.

    A hook concerns the connector whose module it patches, and otherwise the connectors of its patch. The
    patch keeps its other hooks if a server that can still start needs them.
    """
    patch = applied.patch
    concerned = [
        [own] if (own := connectors.owning(hook.module)) else patch.known_connectors for hook in broken
    ]
    stops = tuple(dict.fromkeys(itertools.chain(*concerned)))
    if not all(concerned) or not all(in_use.is_visible(each, build) for each in stops):
        stops = ()
    kept = () if _stops_every_use(stops, patch) else applied.hooks
    hooks = tuple(hook for hook in kept if connectors.owning(hook.module) not in stops)
    return replace(applied, state=State.INCOMPATIBLE, reason=reason, untested=False, hooks=hooks, stops=stops)


def _stops_every_use(stops: Collection[KnownConnector], patch: Patch) -> bool:
    return not stops or (bool(patch.connectors) and set(patch.known_connectors) <= set(stops))


def _drifts(hook: Hook, build: Build) -> list[Drift]:
    if not build.source.exists(hook.module):
        return [Drift(f"the module {hook.module}", None)]
    return [drift for seam in hook.seams if (drift := seams.drift(seam, hook.module, build.source))]


def assess_all(catalogue: Catalogue, build: Build, selection: Selection) -> list[Assessment]:
    """The state of each patch. One that is left out stays `disabled`, but runs if another needs it."""
    if_selected = functools.cache(lambda name: assess(catalogue[name], build))
    found = {
        patch.name: if_selected(patch.name) if selection.includes(patch) else assess(patch, build, False)
        for patch in catalogue.patches
    }
    needed_by: dict[str, list[str]] = {}
    for name in [name for name, each in found.items() if each.is_in_effect]:
        if selection.only_observes(catalogue[name]):
            continue
        patch, needs = catalogue[name], _needs(catalogue[name], if_selected)
        incompatibles = (each for each in needs if each.state is State.INCOMPATIBLE)
        if drifted := [each for each in incompatibles if _stops_every_use(each.stops, patch)]:
            reason = "; ".join(f"it needs {each.patch.name}, and {each.reason}" for each in drifted)
            drifts = tuple(drift for each in drifted for drift in each.drifts)
            stops = min((each.stops for each in drifted), key=len)
            found[name] = Assessment(patch, State.INCOMPATIBLE, reason, drifts=drifts, stops=stops)
            continue
        brought = [each for each in map(if_selected, patch.brings) if each not in needs]
        for each in (*needs, *brought):
            needed_by.setdefault(each.patch.name, []).append(name)
    for name, others in needed_by.items():
        found[name] = replace(if_selected(name), needed_by=tuple(others))
        if not selection.includes(catalogue[name]) and found[name].state is not State.INCOMPATIBLE:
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


def refusal(
    assessments: Collection[Assessment], selection: Selection, used: Collection[KnownConnector | None]
) -> str | None:
    """Why a server that uses these connectors must not start, with the remedy. None if it may."""
    blocking = [
        each
        for each in assessments
        if (each.state is State.INCOMPATIBLE and (not each.stops or any(one in used for one in each.stops)))
        or (each.state is State.UNSUPPORTED and selection.names(each.patch))
    ]
    if not blocking:
        return None
    lines = [describe(each) for each in blocking]
    lines += [
        f"{each.patch.name} is needed by {', '.join(each.needed_by)}." for each in blocking if each.needed_by
    ]
    names = dict.fromkeys(name for each in blocking for name in (each.patch.name, *each.needed_by))
    rest = selection.without(*names)
    them = "it" if len(names) == 1 else "them"
    remedy = f"Install a kv-patches that supports this build, or start without {them}: KV_PATCHES={rest}"
    return "\n".join([*lines, remedy])


def describe(problem: Assessment) -> str:
    scope = " or ".join(each.name for each in problem.stops)
    line = f"{problem.patch.name} is {problem.state.value}: {problem.reason}."
    return f"{line} That stops only a server that uses {scope}." if scope else line
