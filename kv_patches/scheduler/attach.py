"""How a patch's declaration turns its rule on, for every scheduler that is built afterwards."""

import functools
from collections.abc import Callable
from enum import Enum, auto
from types import ModuleType

from kv_patches.runtime import Hook, own_class, state_of, wrap
from kv_patches.scheduler.protocols import Scheduler
from kv_patches.scheduler.releases import MODULE


class Rule(Enum):
    STALE_OUTPUT = auto()
    KV_DELIVERY = auto()
    SILENT_PREEMPTIONS = auto()
    REUSED_ID = auto()
    PROMPT_LOGPROBS = auto()
    PROGRESS = auto()
    PARKING = auto()
    STREAMING_INPUT = auto()
    QUEUED_SESSION = auto()
    UNWRITTEN_BLOCKS = auto()
    RUNNER_STATE = auto()
    BLOCK_OWNERSHIP = auto()
    POLLING = auto()
    DEFERRED_FREE = auto()
    WINDOW_DEFERRED_FREE = auto()
    PREEMPTION_STORM = auto()
    FAILED_LOADS = auto()
    LOAD_DEADLOCK = auto()


ENABLED: set[Rule] = set()

_ADAPTER_SEAMS = (
    "Scheduler.__init__(...)",
    "Scheduler.connector",
    "Scheduler.kv_cache_manager",
    "Scheduler.vllm_config",
    "vllm.config.scheduler:SchedulerConfig.async_scheduling",
    "vllm.config.parallel:ParallelConfig.pipeline_parallel_size",
)


def enables(*rules: Rule, seams: tuple[str, ...]) -> Hook:
    """The patch's own rule comes first. Any others belong to patches that it `needs`.

    Those patches are "not needed" where stock cannot have their fault, so their own hooks do not land
    there. This patch opens the way to the fault, and so brings the rule.
    """

    def apply(module: ModuleType) -> None:
        ENABLED.update(rules)
        _attach_to_each(own_class(module, "Scheduler"))

    return Hook(MODULE, apply, tuple(dict.fromkeys((*_ADAPTER_SEAMS, *seams))))


def attach(scheduler: Scheduler) -> None:
    from kv_patches.scheduler.adapter import Adapter  # It imports the files that import this one.

    state_of(scheduler, Adapter)


@functools.cache
def _attach_to_each(scheduler_class: type) -> None:
    def build(init: Callable[..., None], scheduler: Scheduler, *args: object, **kwargs: object) -> None:
        init(*args, **kwargs)
        attach(scheduler)

    wrap(scheduler_class, "__init__", build)
