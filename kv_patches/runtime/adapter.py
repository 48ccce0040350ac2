"""What the package wraps for itself, whichever patches are on: for the log, and for /metrics."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType

import wrapt

from kv_patches.runtime import in_use, metrics
from kv_patches.runtime.patch import Hook
from kv_patches.runtime.rows import Target

ENGINE_CORE = Target(
    "vllm.v1.engine.core:EngineCore", within_init=("_initialize_kv_caches", "enable_envs_cache")
)
"""In a spawned process, the plugin loads at the start of this class's `__init__`."""
WHEN_STARTED: list[Callable[[], None]] = []
"""Each is called when an engine core has built its workers and its scheduler."""


def _on_started(core: object) -> None:
    for callback in WHEN_STARTED:
        callback()


ROWS = (
    ENGINE_CORE.built(_on_started),
    # The second name is vLLM 0.10's.
    Target(in_use.FACTORY).wrap("create_connector | create_connector_v1", in_use.note_connector),
    Target(in_use.OMNI_SPEC).built(in_use.note_spec),
    Target("prometheus_client").imported(metrics.join_global),
    Target("prometheus_client.multiprocess:MultiProcessCollector").wrap(
        "__init__", metrics.join_multiprocess
    ),
    Target("dynamo.common.utils.prometheus").wrap("get_prometheus_expfmt", metrics.pass_dynamos_filter),
)


def install() -> None:
    def land(hook: Hook, module: ModuleType) -> None:
        # A build that lacks a target still starts. `in_use.is_visible` tells the start-up check of that.
        with contextlib.suppress(AttributeError):
            hook.apply(module)

    for hook in (row.hook((0, 0)) for row in ROWS):
        wrapt.register_post_import_hook(functools.partial(land, hook), hook.module)
