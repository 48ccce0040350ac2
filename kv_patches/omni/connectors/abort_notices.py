"""The part of `omni.abort-leak` in the orchestrator: it tells every stage which live requests it aborts.

A pipeline of one stage has no connector between stages, and its stage is told nothing.

A diffusion worker polls for its payload within a step, which no abort ends. Without the payload it would hold
up its stage until its timeout. So the notice for a request that such a stage has comes `RECEIVE_S` later.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Protocol

from kv_patches.runtime import Hook, defines, logger, own_class, wrap

ABORT_CALL = "kv_patches_discard_payloads"
RECEIVE_S = 30.0
"""A diffusion worker's default `recv_timeout`."""

_ORCHESTRATOR = "vllm_omni.engine.orchestrator"
_HAS_POOLS = defines("vllm_omni.engine.stage_pool")
DIFFUSION_SENDS = defines("vllm_omni.diffusion.worker.stage_payload")

_calls: set["asyncio.Future[None]"] = set()


class _StageRpcClient(Protocol):
    stage_type: str

    def call_utility_async(self, method: str, *args: object) -> Awaitable[object]: ...
    def collective_rpc_async(self, method: str, *, args: tuple[object, ...]) -> Awaitable[object]: ...


class _StagePool(Protocol):
    stage_type: str
    clients: Sequence[_StageRpcClient | None]


class _RequestState(Protocol):
    stage_submit_ts: Mapping[int, float]


class _Orchestrator(Protocol):
    request_states: Mapping[str, _RequestState]
    stage_pools: Sequence[_StagePool]
    # 0.18 has these in place of the pools.
    stage_clients: Sequence[_StageRpcClient]
    _companion_map: Mapping[str, Mapping[str, str]]


def _in_background(work: Awaitable[None]) -> None:
    _calls.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_calls.discard)


async def _tell(client: _StageRpcClient, request_ids: list[str]) -> None:
    try:
        await (
            client.collective_rpc_async(ABORT_CALL, args=(request_ids,))
            if client.stage_type == "diffusion"
            else client.call_utility_async(ABORT_CALL, request_ids)
        )
    except Exception as error:
        logger.warning("kv-patches: a stage keeps the payloads of aborted %r: %r", request_ids, error)


@contextlib.asynccontextmanager
async def _then_telling(
    orchestrator: _Orchestrator,
    stages: Sequence[_StagePool | _StageRpcClient],
    clients: list[_StageRpcClient],
    live: list[str],
) -> AsyncIterator[None]:
    """Around an abort. It sends the calls before any later request, and awaits no busy stage's answer."""
    states = orchestrator.request_states
    reached = {stage for name in live if name in states for stage in states[name].stage_submit_ts}
    is_polled_for = any(
        stage.stage_type == "diffusion" and index in reached for index, stage in enumerate(stages) if index
    )

    def tell_all(names: list[str]) -> None:
        for client in clients if names else ():
            _in_background(_tell(client, names))

    async def tell_later() -> None:
        await asyncio.sleep(RECEIVE_S)
        tell_all([name for name in live if name not in states])

    try:
        yield
    finally:
        if is_polled_for:
            _in_background(tell_later())
        else:
            tell_all(live)
        await asyncio.sleep(0)


def _apply_to_pools(diffusion_sends: bool, module: ModuleType) -> None:
    async def abort(
        inner: Callable[[Collection[str]], Awaitable[object]],
        orchestrator: _Orchestrator,
        request_ids: Collection[str],
    ) -> object:
        pools = orchestrator.stage_pools
        if len(pools) < 2:
            return await inner(request_ids)
        # A request that has ended may have left its payload for someone to fetch.
        live = [name for name in request_ids if name in orchestrator.request_states]
        clients = [
            client
            for pool in pools
            if pool.stage_type != "diffusion" or (diffusion_sends and pool is not pools[-1])
            for client in pool.clients
            if client is not None
        ]
        async with _then_telling(orchestrator, pools, clients, live):
            return await inner(request_ids)

    defined = own_class(module, "Orchestrator")
    base = next(cls for cls in defined.__mro__ if "_abort_request_ids" in vars(cls))
    wrap(base, "_abort_request_ids", abort)


def _apply_to_clients(module: ModuleType) -> None:
    async def abort(
        inner: Callable[[object], Awaitable[None]], orchestrator: _Orchestrator, msg: Mapping[str, list[str]]
    ) -> None:
        if len(stages := orchestrator.stage_clients) < 2:
            return await inner(msg)
        parents = msg["request_ids"]
        # 0.20.0rc1 has moved them to a tracker.
        by_parent = getattr(orchestrator, "_cfg_tracker", orchestrator)._companion_map
        companions = [name for parent in parents for name in by_parent.get(parent, {}).values()]
        live = [name for name in parents if name in orchestrator.request_states] + companions
        clients = [client for client in stages if client.stage_type != "diffusion"]
        async with _then_telling(orchestrator, stages, clients, live):
            return await inner(msg)

    wrap(own_class(module, "Orchestrator"), "_handle_abort", abort)


_UTILITY = "vllm.v1.engine.core_client:AsyncMPClient.call_utility_async(method, ...)"
_DIFFUSION_CLIENT = "vllm_omni.diffusion.stage_diffusion_client:StageDiffusionClient"
_STAGE_TYPE = "vllm_omni.engine.stage_engine_core_client:StageEngineCoreClient.stage_type"
_POOL_SEAMS = (
    "Orchestrator._abort_request_ids(request_ids)",
    "Orchestrator.request_states",
    "OrchestratorRequestState.stage_submit_ts",
    "Orchestrator.stage_pools",
    "vllm_omni.engine.stage_pool:StagePool.clients",
    "vllm_omni.engine.stage_pool:StagePool.stage_type",
    _STAGE_TYPE,
    _UTILITY,
)

HOOKS = (
    Hook(
        _ORCHESTRATOR,
        functools.partial(_apply_to_pools, True),
        (
            *_POOL_SEAMS,
            f"{_DIFFUSION_CLIENT}.collective_rpc_async(method, ...)",
        ),
        _HAS_POOLS & DIFFUSION_SENDS,
    ),
    Hook(
        _ORCHESTRATOR,
        functools.partial(_apply_to_pools, False),
        _POOL_SEAMS,
        _HAS_POOLS & ~DIFFUSION_SENDS,
    ),
    Hook(
        _ORCHESTRATOR,
        _apply_to_clients,
        (
            "Orchestrator._handle_abort(msg)",
            "Orchestrator.request_states",
            "OrchestratorRequestState.stage_submit_ts",
            "Orchestrator.stage_clients",
            "Orchestrator._companion_map | Orchestrator._cfg_tracker",
            "Orchestrator._companion_map | CfgCompanionTracker._companion_map",
            _STAGE_TYPE,
            _UTILITY,
        ),
        when=~_HAS_POOLS,
    ),
)
