"""Tells a decode rank when a request that it is loading has ended, so that it can withdraw the pull."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.mooncake.pull_fields import MODULE, WORKER
from kv_patches.runtime import Hook, members, own_class, state_of, wrap

_FINISHED = "kv_patches_finished_requests"


class _WithdrawingWorker(Protocol):
    receiver_loop: asyncio.AbstractEventLoop


class _LoadingHalf(Protocol):
    is_kv_producer: bool


class _PlannedStep(Protocol):
    finished_req_ids: set[str]


class _StartedLoad(Protocol):
    local_block_ids: list[list[int]] | list[int]


def _unfinished(worker: object) -> dict[str, asyncio.Future[None]]:
    return {}


async def first_to_end(worker: object, request_ids: Collection[str]) -> list[str]:
    """Waits until some of these have ended. It runs on the worker's receiver loop."""
    unfinished = state_of(worker, _unfinished)
    if all(name in unfinished for name in request_ids):
        await asyncio.wait([unfinished[name] for name in request_ids], return_when=asyncio.FIRST_COMPLETED)
    return [name for name in request_ids if name not in unfinished]


def _tell(
    inner: Callable[[_PlannedStep], object], half: _LoadingHalf, scheduler_output: _PlannedStep
) -> object:
    metadata = inner(scheduler_output)
    if scheduler_output.finished_req_ids and not half.is_kv_producer:
        setattr(metadata, _FINISHED, list(scheduler_output.finished_req_ids))
    return metadata


async def _end(worker: _WithdrawingWorker, request_ids: list[str]) -> None:
    for name in request_ids:
        if ending := state_of(worker, _unfinished).pop(name, None):
            ending.set_result(None)


def _start_step(inner: Callable[[object], None], worker: _WithdrawingWorker, metadata: object) -> None:
    # First, since a load of this step may have the id of a request that has just ended.
    if finished := getattr(metadata, _FINISHED, None):
        asyncio.run_coroutine_threadsafe(_end(worker, finished), worker.receiver_loop)
    inner(metadata)


async def _start_loads(
    inner: Callable[[object], Awaitable[None]],
    worker: _WithdrawingWorker,
    reqs_to_recv: Mapping[str, Mapping[str, _StartedLoad]],
) -> None:
    for loads in reqs_to_recv.values():
        for name, load in loads.items():
            if any(load.local_block_ids):
                state_of(worker, _unfinished).setdefault(name, worker.receiver_loop.create_future())
    await inner(reqs_to_recv)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "MooncakeConnectorScheduler"), "build_connector_meta", _tell)
    wrap(own_class(module, WORKER), "start_load_kv", _start_step)
    wrap(own_class(module, WORKER), "_start_load_kv", _start_loads)


HOOK = Hook(
    MODULE,
    _apply,
    (
        *members("MooncakeConnectorScheduler", "build_connector_meta(scheduler_output)", "is_kv_producer"),
        *members(WORKER, "start_load_kv(metadata)", "_start_load_kv(reqs_to_recv)", "receiver_loop"),
        "vllm.v1.core.sched.output:SchedulerOutput.finished_req_ids",
    ),
)
