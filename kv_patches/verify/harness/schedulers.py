"""The schedulers that the installed engines offer, each as a change to a `Setup`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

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
        found = {f"vllm-ascend {name}": variant for name, variant in _ASCEND_VARIANTS.items()}
        if not Build.installed().source.exists(f"{_ASCEND}.scheduler_profiling_chunk"):
            del found["vllm-ascend profiling-chunk"]
        return found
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


def _ascend(sync: str | None, overlapping: str | None, options: dict[str, Any], setup: Setup) -> Setup:
    """What vllm-ascend's platform does with these options of `additional_config`."""
    importlib.import_module("vllm_ascend.patch.platform")
    if setup.async_scheduling:
        base = importlib.import_module("vllm.v1.core.sched.async_scheduler").AsyncScheduler.__base__
        if not base.__module__.startswith("vllm_ascend."):
            raise ImportError("vLLM's async scheduler was imported before vllm-ascend could replace its base")
    name = overlapping if setup.async_scheduling else sync
    return replace(
        setup,
        npu=True,
        scheduler=name and f"{_ASCEND}.{name}",
        additional_config={"scheduler_config": options},
    )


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


_ASCEND_VARIANTS: dict[str, Variant] = {
    "default": functools.partial(_ascend, None, None, {}),
    "balance": functools.partial(_ascend, None, None, {"enable_balance_scheduling": True}),
    "profiling-chunk": _profiling_chunk,
    "recompute": _recompute,
    "batch-job-aware": functools.partial(
        _ascend,
        "batch_job_aware_scheduler.BatchJobAwareScheduler",
        "batch_job_aware_scheduler.BatchJobAwareAsyncScheduler",
        {"batch_job_sched_config": {"enabled": True, "reserve_margin_blocks": 0}},
    ),
    "short-request-first": _short_request_first,
}
