"""Has a Mooncake prefill server start, or stop with the reason.

Symptom: the server never becomes ready, after "Error registering ... with bootstrap server" or
"address already in use".

Cause: a worker waits for its listener, and for its bootstrap server, even if they have failed. The listener
fails if the bootstrap server takes five seconds to answer, as it does while its process registers memory.

Rules:
1. A registration that times out is tried again, and the bootstrap server accepts it twice.
2. The error of a listener or a bootstrap server that cannot start is raised in the worker.
3. The workers of an engine that spans nodes all register on its first node, as from 0.24. With a list on each
   node, a decode rank would ask only some of them, and go without the others' heads.
"""

import threading
import time
from collections.abc import Awaitable
from typing import Any

from kv_patches.connectors.mooncake.releases import BOOTSTRAP, BOUNDS_REGISTRATION
from kv_patches.runtime import VLLM, Cure, Inner, Patch, Side, defines, logger

REGISTRATION_TRIES = 20


class ListenerStart:
    def __init__(self, worker: object) -> None:
        self._error: Exception | None = None

    def register_caches(self, inner: Inner[None]) -> None:
        inner()
        if error := self._error:
            raise RuntimeError(
                f"kv-patches: cannot register with Mooncake's bootstrap server: {error!r}"
            ) from error

    async def listen(self, inner: Inner[Awaitable[None]], ready_event: threading.Event) -> None:
        try:
            await inner(ready_event)
        except Exception as error:
            self._error = error
            ready_event.set()

    async def register(self, inner: Inner[Awaitable[None]]) -> None:
        import httpx

        for _ in range(REGISTRATION_TRIES - 1):
            try:
                return await inner()
            except httpx.TimeoutException:
                logger.warning(
                    "kv-patches: Mooncake's bootstrap server is slow, so this worker registers again"
                )
        return await inner()


async def accept_again(inner: Inner[Awaitable[object]], server: Any, payload: Any) -> object:
    known = server.workers.get(payload.dp_rank)
    if known and known.engine_id == payload.engine_id:
        stages = known.worker_addr.get(payload.tp_rank, {})
        if stages.get(payload.pp_rank) == payload.addr:
            del stages[payload.pp_rank]
    return await inner(payload)


def find_first_node(inner: Inner[tuple[str, int]], vllm_config: Any) -> tuple[str, int]:
    (host, port), parallel = inner(vllm_config), vllm_config.parallel_config
    is_apart = parallel.nnodes_within_dp > 1 and not parallel.local_engines_only and host == "127.0.0.1"
    return parallel.master_addr if is_apart else host, port


def start_server(inner: Inner[None], server: Any) -> None:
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
        "a registration or a bootstrap server that fails stops start-up": BOUNDS_REGISTRATION
        & defines(f"{BOOTSTRAP}._startup_error")
    },
    connector="MooncakeConnector",
    messages=("Error registering ... with bootstrap server",),
    cause="The bootstrap server was slow or refused the worker, which then waits for ever",
    side=Side.PREFILL,
    active_if=lambda config: config.kv_transfer_config.is_kv_producer,
)
