"""The part of `omni.abort-leak` in the orchestrator: it tells every stage which live requests it aborts."""

import asyncio
import functools
from collections.abc import Awaitable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.runtime import Hook, defines, logger, own_class, with_arguments

ABORT_CALL = "kv_patches_discard_payloads"

_ORCHESTRATOR = "vllm_omni.engine.orchestrator"
_HAS_POOLS = defines("vllm_omni.engine.stage_pool")
DIFFUSION_SENDS = defines("vllm_omni.diffusion.worker.stage_payload")

_calls: set["asyncio.Future[None]"] = set()


async def _tell_stages(clients: list[Any], request_ids: list[str]) -> None:
    """Sends the calls before any later request, and does not wait for a busy stage to answer."""

    async def tell(client: Any) -> None:
        try:
            call: Awaitable[Any] = (
                client.collective_rpc_async(ABORT_CALL, args=(request_ids,))
                if client.stage_type == "diffusion"
                else client.call_utility_async(ABORT_CALL, request_ids)
            )
            await call
        except Exception as error:
            logger.warning("kv-patches: a stage keeps the payloads of aborted %r: %r", request_ids, error)

    for client in clients if request_ids else ():
        task = asyncio.ensure_future(tell(client))
        _calls.add(task)
        task.add_done_callback(_calls.discard)
    await asyncio.sleep(0)


def _apply_to_pools(diffusion_sends: bool, module: ModuleType) -> None:
    @with_arguments
    async def abort(wrapped: Any, orchestrator: Any, request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        # A request that has ended may have left its payload for someone to fetch.
        live = [name for name in request_ids if name in orchestrator.request_states]
        pools = orchestrator.stage_pools
        clients = [
            client
            for pool in pools
            if pool.stage_type != "diffusion" or (diffusion_sends and pool is not pools[-1])
            for client in pool.clients
            if client is not None
        ]
        try:
            return await wrapped(request_ids, *args, **kwargs)
        finally:
            await _tell_stages(clients, live)

    defined = own_class(module, "Orchestrator")
    base = next(cls for cls in defined.__mro__ if "_abort_request_ids" in vars(cls))
    wrapt.wrap_function_wrapper(base, "_abort_request_ids", abort)


def _apply_to_clients(module: ModuleType) -> None:
    @with_arguments
    async def abort(wrapped: Any, orchestrator: Any, msg: Any, *args: Any, **kwargs: Any) -> None:
        parents = msg["request_ids"]
        companions = [
            name for parent in parents for name in orchestrator._companion_map.get(parent, {}).values()
        ]
        live = [name for name in parents if name in orchestrator.request_states] + companions
        try:
            await wrapped(msg, *args, **kwargs)
        finally:
            clients = [client for client in orchestrator.stage_clients if client.stage_type != "diffusion"]
            await _tell_stages(clients, live)

    wrapt.wrap_function_wrapper(own_class(module, "Orchestrator"), "_handle_abort", abort)


_UTILITY = "vllm.v1.engine.core_client:AsyncMPClient.call_utility_async(method, ...)"
_POOL_SEAMS = (
    "Orchestrator._abort_request_ids(request_ids)",
    "Orchestrator.request_states",
    "Orchestrator.stage_pools",
    "vllm_omni.engine.stage_pool:StagePool.clients",
    "vllm_omni.engine.stage_pool:StagePool.stage_type",
    _UTILITY,
)

HOOKS = (
    Hook(
        _ORCHESTRATOR,
        functools.partial(_apply_to_pools, True),
        _POOL_SEAMS,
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
            "Orchestrator._companion_map",
            _UTILITY,
        ),
        when=~_HAS_POOLS,
    ),
)
