"""The part of `omni.abort-leak` in the orchestrator: it tells every stage which live requests it aborts.

A pipeline of one stage has no connector between stages, and its stage is told nothing.

A diffusion worker polls for its payload within a step, which no abort ends. Without the payload it would hold
up its stage until its timeout. So the notice for a request that such a stage has comes `RECEIVE_S` later.

A request that is answered can leave payloads too, as when a talker stops before it has read all of the
thinker's chunks. The stages are told of all such requests together, once in `COLLECT_S`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Collection, Mapping, Sequence

from kv_patches.engine.added_fields import DISCARD_PAYLOADS
from kv_patches.omni.connectors import releases
from kv_patches.omni.connectors.protocols import Orchestrator, StageCoreClient, StagePool
from kv_patches.runtime import Inner, logger, state_of

RECEIVE_S = 30.0
"""A diffusion worker's default `recv_timeout`."""
COLLECT_S = 30.0

_calls: set["asyncio.Future[None]"] = set()


def _in_background(work: Awaitable[None]) -> None:
    _calls.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_calls.discard)


async def _tell(client: StageCoreClient, request_ids: list[str]) -> None:
    try:
        if client.stage_type == "diffusion":
            await client.collective_rpc_async(DISCARD_PAYLOADS, args=(request_ids,))
        else:
            await client.call_utility_async(DISCARD_PAYLOADS, request_ids)
    except Exception as error:
        logger.warning("kv-patches: a stage keeps the payloads of aborted %r: %r", request_ids, error)


@contextlib.asynccontextmanager
async def _then_telling(
    orchestrator: Orchestrator,
    stages: Sequence[StagePool | StageCoreClient],
    clients: list[StageCoreClient],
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


def _clients(pools: Sequence[StagePool]) -> list[StageCoreClient]:
    senders = pools[:-1] if releases.diffusion_sends() else ()
    told = [pool for pool in pools if pool.stage_type != "diffusion" or pool in senders]
    return [client for pool in told for client in pool.clients if client is not None]


def _answered(_orchestrator: Orchestrator) -> list[str]:
    return []


def note_answered(inner: Inner[None], orchestrator: Orchestrator, request_ids: Collection[str]) -> None:
    """A request that leaves before its last stage has finished, such as a companion, may still be read."""
    states, answered = orchestrator.request_states, state_of(orchestrator, _answered)

    def tell_all() -> None:
        names, answered[:] = [name for name in answered if name not in states], []
        for client in _clients(orchestrator.stage_pools) if names else ():
            _in_background(_tell(client, names))

    for name in request_ids if len(orchestrator.stage_pools) > 1 else ():
        if (state := states.get(name)) and state.final_stage_id in state.finished_final_output_stage_ids:
            if not answered:
                asyncio.get_running_loop().call_later(COLLECT_S, tell_all)
            answered.append(name)
    inner(request_ids)


async def abort_in_pools(
    inner: Inner[Awaitable[object]], orchestrator: Orchestrator, request_ids: Collection[str]
) -> object:
    if len(pools := orchestrator.stage_pools) < 2:
        return await inner(request_ids)
    # A request that has left the orchestrator, such as a companion, may have a payload that is still wanted.
    live = [name for name in request_ids if name in orchestrator.request_states]
    async with _then_telling(orchestrator, pools, _clients(pools), live):
        return await inner(request_ids)


async def abort_in_clients(
    inner: Inner[Awaitable[None]], orchestrator: Orchestrator, msg: Mapping[str, list[str]]
) -> None:
    """The same for releases that have no pools."""
    if len(stages := orchestrator.stage_clients) < 2:
        return await inner(msg)
    parents, by_parent = msg["request_ids"], releases.companions(orchestrator)
    companions = [name for parent in parents for name in by_parent.get(parent, {}).values()]
    live = [name for name in parents if name in orchestrator.request_states] + companions
    clients = [client for client in stages if client.stage_type != "diffusion"]
    async with _then_telling(orchestrator, stages, clients, live):
        return await inner(msg)
