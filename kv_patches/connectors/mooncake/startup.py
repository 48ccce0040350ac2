"""Has a Mooncake prefill server start, or stop with the reason.

Symptom: the server never becomes ready, after "Error registering ... with bootstrap server" or
"address already in use".

Cause: a worker waits for its listener, and for its bootstrap server, even if they have failed. The listener
fails if the bootstrap server takes five seconds to answer, as it does while its process registers memory.

Rules:
1. A registration that times out is tried again, and the bootstrap server accepts it twice.
2. The error of a listener or a bootstrap server that cannot start is raised in the worker.
"""

import threading
import time
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.mooncake.pull_fields import MODULE, WORKER
from kv_patches.runtime import (
    VLLM,
    Cure,
    Hook,
    Patch,
    Side,
    defines,
    logger,
    members,
    mentions,
    own_class,
    state_of,
    wrap,
)

REGISTRATION_TRIES = 20
_UTILS, _SERVER = MODULE.replace("mooncake_connector", "mooncake_utils"), "MooncakeBootstrapServer"
_BOUNDS_REGISTRATION = mentions(f"{MODULE}:{WORKER}.register_worker_with_bootstrap", "TimeoutException")


class _Registration(Protocol):
    engine_id: str
    dp_rank: int
    tp_rank: int
    pp_rank: int
    addr: str


class _RegisteredEngine(Protocol):
    engine_id: str
    worker_addr: dict[int, dict[int, str]]


class _BootstrapServer(Protocol):
    port: int
    server_thread: threading.Thread | None
    workers: dict[int, _RegisteredEngine]


def _listener_errors(worker: object) -> list[Exception]:
    return []


async def _register(inner: Callable[[], Awaitable[None]], worker: object) -> None:
    import httpx

    for _ in range(REGISTRATION_TRIES - 1):
        try:
            return await inner()
        except httpx.TimeoutException:
            logger.warning("kv-patches: Mooncake's bootstrap server is slow, so this worker registers again")
    return await inner()


async def _accept_again(
    inner: Callable[[_Registration], Awaitable[object]], server: _BootstrapServer, payload: _Registration
) -> object:
    known = server.workers.get(payload.dp_rank)
    if known and known.engine_id == payload.engine_id:
        stages = known.worker_addr.get(payload.tp_rank, {})
        if stages.get(payload.pp_rank) == payload.addr:
            del stages[payload.pp_rank]
    return await inner(payload)


async def _listen(
    inner: Callable[[threading.Event], Awaitable[None]], worker: object, ready_event: threading.Event
) -> None:
    try:
        await inner(ready_event)
    except Exception as error:
        state_of(worker, _listener_errors).append(error)
        ready_event.set()


def _register_caches(inner: Callable[[], None], worker: object) -> None:
    inner()
    for error in state_of(worker, _listener_errors):
        raise RuntimeError(
            f"kv-patches: cannot register with Mooncake's bootstrap server: {error!r}"
        ) from error


def _start_server(inner: Callable[[], None], server: _BootstrapServer) -> None:
    # The stock method never returns if the server's thread ends.
    starting = threading.Thread(target=inner, daemon=True)
    starting.start()
    while starting.is_alive():
        thread = server.server_thread
        if thread and thread.ident and not thread.is_alive():
            raise RuntimeError(
                f"kv-patches: Mooncake's bootstrap server cannot listen on port {server.port}. "
                "Give each prefill server of a host its own VLLM_MOONCAKE_BOOTSTRAP_PORT."
            )
        time.sleep(0.01)


def _apply_to_workers(module: ModuleType) -> None:
    worker = own_class(module, WORKER)
    wrap(worker, "register_worker_with_bootstrap", _register)
    wrap(worker, "_mooncake_sender_listener", _listen)
    wrap(worker, "register_kv_caches", _register_caches)
    wrap(own_class(module, _SERVER), "register_worker", _accept_again)


def _apply_to_server(module: ModuleType) -> None:
    wrap(own_class(module, _SERVER), "start", _start_server)


PATCH = Patch(
    name="worker.mooncake-startup",
    symptom="With Mooncake, a prefill server never starts if its bootstrap server is slow or cannot listen",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/55114",
        Cure("https://github.com/vllm-project/vllm/pull/55763"),
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.32"),
    not_needed={
        "a registration or a bootstrap server that fails stops start-up": _BOUNDS_REGISTRATION
        & defines(f"{_UTILS}:{_SERVER}._startup_error")
    },
    hooks=(
        Hook(
            MODULE,
            _apply_to_workers,
            (
                *members(
                    WORKER,
                    "register_worker_with_bootstrap()",
                    "_mooncake_sender_listener(ready_event)",
                    "register_kv_caches(...)",
                ),
                _SERVER,
                *members(f"{_UTILS}:{_SERVER}", "register_worker(payload)", "workers"),
                *members(f"{_UTILS}:EngineEntry", "engine_id", "worker_addr"),
                *members(
                    f"{_UTILS}:RegisterWorkerPayload", "engine_id", "dp_rank", "tp_rank", "pp_rank", "addr"
                ),
            ),
            when=~_BOUNDS_REGISTRATION,
        ),
        Hook(_UTILS, _apply_to_server, members(_SERVER, "start(...)", "server_thread", "port")),
    ),
    connector="MooncakeConnector",
    messages=("Error registering ... with bootstrap server",),
    cause="The bootstrap server was slow or refused the worker, which then waits for ever",
    side=Side.PREFILL,
    active_if=lambda config: config.kv_transfer_config.is_kv_producer,
)
