"""The part of `omni.abort-leak` in the orchestrator: it tells every stage which live requests it aborts.

A pipeline of one stage has no connector between stages, and its stage is told nothing.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Protocol

from kv_patches.runtime import Hook, defines, logger, own_class, wrap

ABORT_CALL = "kv_patches_discard_payloads"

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


class _Orchestrator(Protocol):
    request_states: Mapping[str, object]
    stage_pools: Sequence[_StagePool]
    # 0.18 has these in place of the pools.
    stage_clients: Sequence[_StageRpcClient]
    _companion_map: Mapping[str, Mapping[str, str]]


async def _tell_stages(clients: list[_StageRpcClient], request_ids: list[str]) -> None:
    """Sends the calls before any later request, and does not wait for a busy stage to answer."""

    async def tell(client: _StageRpcClient) -> None:
        try:
            await (
                client.collective_rpc_async(ABORT_CALL, args=(request_ids,))
                if client.stage_type == "diffusion"
                else client.call_utility_async(ABORT_CALL, request_ids)
            )
        except Exception as error:
            logger.warning("kv-patches: a stage keeps the payloads of aborted %r: %r", request_ids, error)

    for client in clients if request_ids else ():
        task = asyncio.ensure_future(tell(client))
        _calls.add(task)
        task.add_done_callback(_calls.discard)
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
        try:
            return await inner(request_ids)
        finally:
            await _tell_stages(clients, live)

    defined = own_class(module, "Orchestrator")
    base = next(cls for cls in defined.__mro__ if "_abort_request_ids" in vars(cls))
    wrap(base, "_abort_request_ids", abort)


def _apply_to_clients(module: ModuleType) -> None:
    async def abort(
        inner: Callable[[object], Awaitable[None]], orchestrator: _Orchestrator, msg: Mapping[str, list[str]]
    ) -> None:
        if len(orchestrator.stage_clients) < 2:
            return await inner(msg)
        parents = msg["request_ids"]
        # 0.20.0rc1 has moved them to a tracker.
        by_parent = getattr(orchestrator, "_cfg_tracker", orchestrator)._companion_map
        companions = [name for parent in parents for name in by_parent.get(parent, {}).values()]
        live = [name for name in parents if name in orchestrator.request_states] + companions
        try:
            await inner(msg)
        finally:
            clients = [client for client in orchestrator.stage_clients if client.stage_type != "diffusion"]
            await _tell_stages(clients, live)

    wrap(own_class(module, "Orchestrator"), "_handle_abort", abort)


_UTILITY = "vllm.v1.engine.core_client:AsyncMPClient.call_utility_async(method, ...)"
_DIFFUSION_CLIENT = "vllm_omni.diffusion.stage_diffusion_client:StageDiffusionClient"
_STAGE_TYPE = "vllm_omni.engine.stage_engine_core_client:StageEngineCoreClient.stage_type"
_POOL_SEAMS = (
    "Orchestrator._abort_request_ids(request_ids)",
    "Orchestrator.request_states",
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
            "Orchestrator.stage_clients",
            "Orchestrator._companion_map | Orchestrator._cfg_tracker",
            "Orchestrator._companion_map | CfgCompanionTracker._companion_map",
            _STAGE_TYPE,
            _UTILITY,
        ),
        when=~_HAS_POOLS,
    ),
)
