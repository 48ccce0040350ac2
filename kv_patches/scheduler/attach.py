"""How a patch declares its rule, and turns it on for every scheduler that is built afterwards."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import VLLM, Hook, Patch, Sign, activity, members, own_class, state_of, wrap
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.releases import MODULE, OUTPUT

ENABLED: set[str] = set()
"""A rule has the name of its patch."""

_ADAPTER_SEAMS = (
    *members("Scheduler", "connector", "kv_cache_manager", "requests", "running", "vllm_config"),
    "Scheduler.__init__(...)",
    "Scheduler.schedule(...)",
    "Scheduler.update_from_output(scheduler_output, model_runner_output)",
    f"{OUTPUT}:SchedulerOutput.num_scheduled_tokens",
    "vllm.config.scheduler:SchedulerConfig.async_scheduling",
    "vllm.config.parallel:ParallelConfig.pipeline_parallel_size",
)


def rule(
    name: str,
    seams: tuple[str, ...],
    hooks: tuple[Hook, ...] = (),
    needs: tuple[str, ...] = (),
    brings: tuple[str, ...] = (),
    **fields: Any,
) -> Patch:
    """A patch that the adapter calls. Unless `fields` say otherwise, every vLLM needs it.

    The patches that it `brings` are "not needed" where stock cannot have their fault, so their own hooks
    do not land there. This patch opens the way to the fault, and so turns their rules on with its own.
    """
    fields = {
        "engine": VLLM,
        "offered": ">=0.18",
        "not_needed": {},
        "active_if": activity.when_marked,
        **fields,
    }
    hooks = (enables(name, *brings, seams=seams), *hooks)
    return Patch(name, hooks=hooks, needs=(*brings, *needs), brings=brings, **fields)


def enables(*rules: str, seams: tuple[str, ...], when: Sign = ALWAYS) -> Hook:
    def apply(module: ModuleType) -> None:
        ENABLED.update(rules)
        _attach_to_each(own_class(module, "Scheduler"))

    return Hook(MODULE, apply, tuple(dict.fromkeys((*_ADAPTER_SEAMS, *seams))), when)


def attach(scheduler: Scheduler) -> None:
    from kv_patches.scheduler.adapter import Adapter  # It imports the files that import this one.

    state_of(scheduler, Adapter)


@functools.cache
def _attach_to_each(scheduler_class: type) -> None:
    def build(init: Callable[..., None], scheduler: Scheduler, *args: object, **kwargs: object) -> None:
        init(*args, **kwargs)
        attach(scheduler)

    wrap(scheduler_class, "__init__", build)
