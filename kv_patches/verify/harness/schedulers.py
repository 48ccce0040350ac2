"""The schedulers that the installed engines offer, each as a change to a `Setup`."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from kv_patches.runtime import wrap
from kv_patches.runtime.build import Build
from kv_patches.scheduler.releases import TRACKS_STALE_OUTPUT
from kv_patches.verify.harness.engine import Setup

Variant = Callable[[Setup], Setup]

_VLLM: dict[str, Variant] = {"vllm": lambda setup: setup}
_ASCEND = "vllm_ascend.core"
_OMNI = "vllm_omni.core.sched.omni_ar_scheduler"


def variants() -> dict[str, Variant]:
    """By name. Using one of a plugin's imports that plugin, which changes vLLM for the whole process."""
    if importlib.util.find_spec("vllm_ascend"):
        # vLLM's own never runs there, and once imported its async one would not derive from vllm-ascend's.
        return {
            f"vllm-ascend {name}": variant
            for name, (module, variant) in _ASCEND_VARIANTS.items()
            if module is None or _ascend_has(module)
        }
    if importlib.util.find_spec("vllm_omni"):
        return {**_VLLM, "vllm-omni autoregressive": _omni}
    return _VLLM


def has_upstream_fix() -> bool:
    return TRACKS_STALE_OUTPUT.holds(Build.installed())


def under_the_main_patches() -> dict[str, Variant]:
    """With upstream's fix they have no work, and what the plugins' copies lack is for other patches."""
    return _VLLM if has_upstream_fix() else variants()


def _omni(setup: Setup) -> Setup:
    setup = replace(setup, v2_runner=False)  # It does not pass on what the V2 runner needs.
    # 0.18 has no async one.
    if setup.async_scheduling and hasattr(importlib.import_module(_OMNI), "OmniARAsyncScheduler"):
        return replace(setup, scheduler=f"{_OMNI}.OmniARAsyncScheduler")
    return replace(setup, scheduler=f"{_OMNI}.OmniARScheduler", async_scheduling=False)


@functools.cache
def _ascend_has(module: str) -> bool:
    return Build.installed().source.exists(f"{_ASCEND}.{module}")


@functools.cache
def _ascend_defines(name: str) -> bool:
    return Build.installed().source.find(f"vllm_ascend.{name}") is not None


def _always_balances() -> bool:
    """From 0.21 the balance scheduler is the base of every other, and an option turns its policy on."""
    return _ascend_defines("patch.platform.patch_balance_schedule:_balance_scheduling_enabled") or (
        _ascend_defines("ascend_config:SchedulerConfig")
    )


def _patch_platform() -> None:
    """They replace vLLM's Mamba manager, which an engine core built before them has already registered."""
    patches, registry = "vllm_ascend.patch.platform", sys.modules.get("vllm.v1.kv_cache_spec_registry")
    if registry and patches not in sys.modules:
        registry._REGISTRY_KVCACHESPEC_LIST.clear()
    importlib.import_module(patches)


def _ascend(sync: str | None, overlapping: str | None, options: dict[str, Any], setup: Setup) -> Setup:
    """What vllm-ascend's platform does with these options of `additional_config`."""
    _patch_platform()
    if setup.async_scheduling and _always_balances():
        base = importlib.import_module("vllm.v1.core.sched.async_scheduler").AsyncScheduler.__base__
        if not base.__module__.startswith("vllm_ascend."):
            raise ImportError("vLLM's async scheduler was imported before vllm-ascend could replace its base")
    name = overlapping if setup.async_scheduling else sync
    if not _ascend_defines("ascend_config:SchedulerConfig"):
        # The stable releases' V2 runner is a preview, and 0.23's cannot start on its own vLLM.
        return replace(
            setup,
            npu=True,
            v2_runner=False,
            scheduler=name and f"{_ASCEND}.{name}",
            additional_config=options,
        )
    return replace(
        setup,
        npu=True,
        scheduler=name and f"{_ASCEND}.{name}",
        additional_config={"scheduler_config": options},
    )


def _balance(setup: Setup) -> Setup:
    if _always_balances():
        return _ascend(None, None, {"enable_balance_scheduling": True}, setup)
    name = "AsyncBalanceScheduler" if setup.async_scheduling else "BalanceScheduler"
    return replace(_ascend(None, None, {}, setup), scheduler=f"{__package__}.ascend_balance.{name}")


def _dynamic_batch(setup: Setup) -> Setup:
    """It has no async form. Without its table of latencies, it keeps the token budget."""
    name = "scheduler_dynamic_batch.SchedulerDynamicBatch"
    setup = _ascend(name, name, {}, setup)
    _import_dynamic_batch()
    return setup


@functools.cache
def _import_dynamic_batch() -> None:
    importlib.import_module("vllm.config").SchedulerConfig.SLO_limits_for_dynamic_batch = -1
    stand_in = ModuleType("pandas")  # For reading that table.
    sys.modules.setdefault("pandas", stand_in)
    module = importlib.import_module(f"{_ASCEND}.scheduler_dynamic_batch")
    if sys.modules["pandas"] is stand_in:
        del sys.modules["pandas"]
    # 0.23's starts only where a build has taught it this argument of its vLLM's.
    wrap(module.SchedulerDynamicBatch, "__init__", lambda init, scheduler, *, hash_block_size=None: init())


def _profiling_chunk(setup: Setup) -> Setup:
    setup = replace(setup, async_scheduling=False, pp=max(2, setup.pp))
    options = {"profiling_chunk_config": {"enabled": True, "min_chunk": 4}}
    return _ascend("scheduler_profiling_chunk.ProfilingChunkScheduler", None, options, setup)


def _recompute(setup: Setup) -> Setup:
    # It is for decode servers, where vllm-ascend's connectors allow no PP.
    names = ("recompute_scheduler.RecomputeScheduler", "recompute_scheduler.AsyncRecomputeScheduler")
    return _ascend(*names, {}, replace(setup, pp=1))


def _short_request_first(setup: Setup) -> Setup:
    options = {"short_request_first_config": {"enabled": True, "threshold": 6}}
    name = "short_request_first_scheduler.ShortRequestFirstAsyncScheduler"
    return _ascend(None, name, options, replace(setup, policy="fcfs"))


def _batch_job_aware(setup: Setup) -> Setup:
    name = "batch_job_aware_scheduler.BatchJobAware{}Scheduler"
    options = {"batch_job_sched_config": {"enabled": True, "reserve_margin_blocks": 0}}
    return _ascend(name.format(""), name.format("Async"), options, setup)


_ASCEND_VARIANTS: dict[str, tuple[str | None, Variant]] = {
    "default": (None, functools.partial(_ascend, None, None, {})),
    "balance": (None, _balance),
    "profiling-chunk": ("scheduler_profiling_chunk", _profiling_chunk),
    "recompute": ("recompute_scheduler", _recompute),
    "dynamic-batch": ("scheduler_dynamic_batch", _dynamic_batch),
    "batch-job-aware": ("batch_job_aware_scheduler", _batch_job_aware),
    "short-request-first": ("short_request_first_scheduler", _short_request_first),
}
"""Each with its module, if only some releases have it."""
