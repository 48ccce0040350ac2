"""Applies the selected patches in a live process, each hook when its module is imported."""

import contextlib
import functools
import gc
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import ModuleType

import wrapt

from kv_patches import VARIABLE
from kv_patches.runtime import activity, adapter, board, in_use, reuse
from kv_patches.runtime.assessment import Assessment, State, assess_all, describe, incompatible, refusal
from kv_patches.runtime.build import Build, version_of
from kv_patches.runtime.connectors import KnownConnector
from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.log import announce, logger
from kv_patches.runtime.metrics import COLLECTOR
from kv_patches.runtime.patch import Hook, ServerConfig, own_class
from kv_patches.runtime.seams import Drift, Seam
from kv_patches.runtime.selection import Catalogue, Selection

_RAY_FORWARD_LIST = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"

_assessments: dict[str, Assessment] = {}
_announced: set[tuple[str, str]] = set()
_used: set[KnownConnector | None] = set()


def states() -> dict[str, State]:
    """The state of each patch in this process. Empty until the plugin has loaded."""
    return {name: each.state for name, each in _assessments.items()}


def activate(catalogue: Catalogue, value: str) -> None:
    if _assessments:
        return
    selection, build = catalogue.select(value), Build.installed()
    assessments = reuse.load(catalogue, build, selection) or _check(catalogue, selection)
    board.BOARD.open()
    _forward_through_ray(VARIABLE, board.VARIABLE, reuse.VARIABLE)
    for each in assessments:
        is_applied = each.state is State.APPLIED
        _assessments[each.patch.name] = replace(each, state=State.PENDING) if is_applied else each
    _log(assessments, build, value, selection)
    applied = [each.patch for each in assessments if each.is_in_effect]
    COLLECTOR.start([patch.name for patch in applied])
    activity.watch([each.patch for each in assessments if each.is_in_effect or _runs_for_others(each)])
    activity.OBSERVING.update(patch.name for patch in applied if selection.only_observes(patch))
    in_use.LISTENERS.append(functools.partial(_on_use, selection))
    adapter.WHEN_STARTED.append(_log_active)
    adapter.install()
    for each in assessments:
        for hook in each.hooks:
            is_fallback = each.state is State.UNSUPPORTED
            land = hook.apply if is_fallback else functools.partial(_land, each, hook, selection)
            wrapt.register_post_import_hook(land, hook.module)


def _check(catalogue: Catalogue, selection: Selection) -> list[Assessment]:
    with _without_gc():
        build = Build.installed()
        assessments = assess_all(catalogue, build, selection)
        if message := refusal(assessments, selection, used=()):
            raise StartupRefused(message)
        reuse.save(assessments, catalogue, build, selection)
        del build  # Frees its syntax trees before the collector can walk them.
    return assessments


def _on_use(selection: Selection, used: set[KnownConnector | None], configs: Sequence[ServerConfig]) -> None:
    _used.update(used)
    _stop_if_refused(selection)
    activity.on_use(used, configs)


def _stop_if_refused(selection: Selection) -> None:
    if message := refusal(_assessments.values(), selection, _used):
        raise StartupRefused(message)


def _runs_for_others(assessment: Assessment) -> bool:
    return assessment.state is State.DISABLED and bool(assessment.needed_by)


def _log_active() -> None:
    active = activity.among(list(_assessments))
    needed = [name for name in active if _runs_for_others(_assessments[name])]
    selected = ", ".join(name for name in active if name not in needed) or "none"
    others = f"; and, since those need them: {', '.join(needed)}" if needed else ""
    logger.info("kv-patches: can act in this server: %s%s", selected, others)


def _log(assessments: list[Assessment], build: Build, value: str, selection: Selection) -> None:
    announce(f"kv-patches: on; version {version_of()}; {VARIABLE}={value}")
    applied = sum(each.state is State.APPLIED for each in assessments)
    logger.debug("kv-patches: this build needs %d of %d patches", applied, len(assessments))
    for each in assessments:
        if each.state is State.UNSUPPORTED:
            logger.warning("kv-patches: %s is unsupported: %s", each.patch.name, each.reason)
        elif each.state is State.INCOMPATIBLE:
            logger.warning("kv-patches: %s", describe(each))
        elif _runs_for_others(each) and each.patch.name in selection.removed:
            announce(f"kv-patches: {each.patch.name} is disabled: {each.reason}")
    ahead = [
        each.patch
        for each in assessments
        if each.untested and build.is_newer_than_the_matrix(each.patch.engine)
    ]
    if ahead:
        logger.warning(
            "kv-patches: %s is newer than the support table and shows no sign of an upstream fix for these "
            "patches, so they run untested: %s. `kv-patches verify` tests them on this build.",
            " and ".join(dict.fromkeys(build.describe(patch.engine) for patch in ahead)),
            ", ".join(patch.name for patch in ahead),
        )


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Turns the cycle collector off. Parsing makes so many objects that it would run again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _forward_through_ray(*variables: str) -> None:
    """Adds these variables to the list of those that vLLM copies to its Ray actors."""
    listed = [name.strip() for name in os.environ.get(_RAY_FORWARD_LIST, "").split(",") if name.strip()]
    os.environ[_RAY_FORWARD_LIST] = ",".join(dict.fromkeys([*listed, *variables]))


def _land(assessment: Assessment, hook: Hook, selection: Selection, module: ModuleType) -> None:
    name = assessment.patch.name

    def give_up(problem: str) -> None:
        found = incompatible(assessment, [hook], f"{assessment.reason}, but {problem}", Build.installed())
        earlier = _assessments[name].stops
        _assessments[name] = replace(found, stops=found.stops and tuple({*earlier, *found.stops}))
        _stop_if_refused(selection)
        logger.warning("kv-patches: %s", describe(found))

    # The source was checked at start-up, but another plugin may have changed the module since.
    if gone := [Drift(seam, None) for seam in hook.seams if not _is_live(seam, module)]:
        return give_up(f"in the imported {hook.module}, " + "; ".join(map(str, gone)))
    try:
        hook.apply(module)
    except Exception as error:
        # No error may escape: the importer would take an ImportError for a missing optional feature.
        return give_up(f"patching {hook.module} raised {error!r}")
    if _assessments[name].state is State.PENDING:
        _assessments[name] = assessment
    if (name, hook.module) not in _announced:
        _announced.add((name, hook.module))
        board.BOARD.add(name)
        note = " (untested on this release)" if assessment.untested else ""
        logger.debug("kv-patches: applied %s to %s%s", name, hook.module, note)
    return None


def _is_live(text: str, module: ModuleType) -> bool:
    """Whether the imported module still has a seam. Only its own functions can be checked this early."""
    for seam in Seam.alternatives(text, module.__name__):
        if seam.module != module.__name__ or seam.parameters is None:
            return True
        owner, _, function = seam.path.rpartition(".")
        if owner and not hasattr(module, owner):
            continue
        if callable(getattr(own_class(module, owner) if owner else module, function, None)):
            return True
    return False
