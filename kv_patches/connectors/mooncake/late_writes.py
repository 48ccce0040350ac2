"""How a decode rank learns that a prefill worker can no longer write to the blocks of a failed load.

A pull is in doubt if its worker has reported a failed write, which may still land, or if its answer is
overdue or may be lost. Its requests have failed by then, and their blocks stay taken.

1. A pull names the port of one transfer engine, and its worker can write only through that engine.
2. If a doubt lasts, the rank opens a second engine, and later pulls name that one.
3. It closes the first when no load that can still succeed has named it. That ends the doubt.
4. The death of the worker's process ends it too. But TCP may deliver what a dead process has sent, so there
   it counts only if the engine cannot be closed.
"""

import asyncio
import functools
import re
from collections.abc import Callable
from typing import Any, Protocol
from urllib.parse import urlsplit

from kv_patches.connectors.mooncake import releases
from kv_patches.connectors.mooncake.protocols import VllmMooncakeWorker
from kv_patches.runtime import Inner, Intervention, logger, state_of, wrap
from kv_patches.transfer.replaceable_engine import ReplaceableEngine

FAILED_WRITE = re.compile("Mooncake transfer engine|TENT range .* TIMEOUT")
"""In a prefill worker's answer. Its other errors come before it writes."""
GRACE_S = 3.0
"""An answer, or a refused connection, often ends a doubt within this time."""
REST_S = 15.0
"""After an engine has been closed. It doubles with each attempt that fails."""
LAST_BYTES_S = 0.5
"""For what a process had sent when it died."""
CLOSED = Intervention(
    "closed_transfer_engines", "Mooncake transfer engines that were replaced to stop a late write"
)


class OpenPull(Protocol):
    is_cut_off: asyncio.Future[None]
    """Done when the engine that it names has been closed."""

    def is_in_doubt(self) -> bool: ...

    def can_succeed(self) -> bool:
        """Whether one of its requests still waits for KV."""


async def is_refused(address: str) -> bool:
    """Whether the port refuses connections. ZeroMQ cannot tell that from a live but unreachable host."""
    place = urlsplit(address)
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(place.hostname, place.port), 1)
    except (OSError, asyncio.TimeoutError) as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return False


class LateWrites:
    """One decode rank's transfer engines and the pulls that name each. Only its receiver loop uses this."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        self._worker = worker
        self.engine: ReplaceableEngine | None = None
        self.ports: dict[OpenPull, int] = {}
        """The port that each open pull has named."""
        self._closing: asyncio.Task[None] | None = None
        self._failed_attempts = 0

    def doubt_has_begun(self) -> None:
        if self._closing is None or self._closing.done():
            self._closing = asyncio.create_task(self._close_while_in_doubt())

    async def has_gone(self, address: str) -> bool:
        """Whether the worker has died, and its writes with it."""
        engine = self.engine
        will_close = engine and engine.protocol == "tcp" and engine.can_be_replaced
        if (will_close and not self._failed_attempts) or not await is_refused(address):
            return False
        await asyncio.sleep(LAST_BYTES_S)
        return True

    async def _close_while_in_doubt(self) -> None:
        while self.engine and self.engine.can_be_replaced:
            await asyncio.sleep(GRACE_S)
            if not any(pull.is_in_doubt() for pull in self.ports):
                return
            try:
                await self._close(self.engine)
                self._failed_attempts = 0
            except Exception as error:
                self._failed_attempts += 1
                logger.warning("kv-patches: the blocks of failed Mooncake pulls stay taken, since %s", error)
            await asyncio.sleep(REST_S * 2 ** min(self._failed_attempts, 6))

    async def _close(self, engine: ReplaceableEngine) -> None:
        in_thread, old = asyncio.get_running_loop().run_in_executor, self._worker.rpc_port
        self._worker.rpc_port = await in_thread(None, self._on_device, engine.replace)
        while any(port == old and pull.can_succeed() for pull, port in self.ports.items()):
            await asyncio.sleep(0.5)
        await in_thread(None, self._on_device, engine.close_old)
        CLOSED.record("port %d has taken the place of port %d", self._worker.rpc_port, old)
        for pull, port in self.ports.items():
            if port == old and pull.is_in_doubt() and not pull.is_cut_off.done():
                pull.is_cut_off.set_result(None)

    def _on_device(self, call: Callable[[], Any]) -> Any:
        releases.bind_thread_to_device(self._worker)
        return call()


def make_engine_replaceable(inner: Inner[None], worker: VllmMooncakeWorker, vllm_config: Any) -> None:
    def make(engine_class: Callable[[], object]) -> object:
        engine = state_of(worker, LateWrites).engine = ReplaceableEngine(engine_class)
        return engine

    def load(stock: Callable[[], Any]) -> object:
        return (engine_class := stock()) and functools.partial(make, engine_class)

    name, rule = (
        ("_load_transfer_engine", load) if releases.imports_engine_late() else ("TransferEngine", make)
    )
    is_written_to = vllm_config.kv_transfer_config.kv_role != "kv_producer"
    if not is_written_to or releases.reads_by_itself(worker) or vars(releases.module())[name] is None:
        return inner(vllm_config)
    with wrap(releases.module(), name, rule):
        return inner(vllm_config)
