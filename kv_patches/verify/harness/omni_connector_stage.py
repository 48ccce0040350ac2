"""The way of an abort: the real orchestrator, engine core and worker class, joined without sockets."""

import asyncio
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cloudpickle
from vllm.v1.engine.core import EngineCore
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.worker_base import WorkerBase
from vllm_omni.engine.orchestrator import Orchestrator, OrchestratorRequestState

HAS_POOLS = importlib.util.find_spec("vllm_omni.engine.stage_pool") is not None


class StageClient:
    """Hands each call to an engine core whose scheduler and model are scripted."""

    stage_type = "llm"
    final_output = False

    def __init__(self, worker: object = None) -> None:
        worker = worker or object.__new__(WorkerBase)
        self.worker_calls: list[bytes | str] = []

        def collective_rpc(
            method: Callable[..., object] | str, _timeout: object = None, args: Any = (), kwargs: Any = None
        ) -> list[object]:
            # As the executors send it to another process.
            sent = method if isinstance(method, str) else cloudpickle.dumps(method)
            self.worker_calls.append(sent)
            return [run_method(worker, sent, args, kwargs or {})]

        self.core = object.__new__(EngineCore)
        self.core.scheduler = mock.Mock(requests={})
        self.core.model_executor = SimpleNamespace(collective_rpc=collective_rpc)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self.core.abort_requests(request_ids)

    async def call_utility_async(self, method: str, *args: Any) -> Any:
        return getattr(self.core, method)(*args)


class Pipeline:
    def __init__(self, *clients: Any) -> None:
        queues: list[Any] = [mock.AsyncMock() for _ in range(3)]
        if HAS_POOLS:
            from vllm_omni.engine.stage_pool import StagePool

            self.orchestrator = Orchestrator(*queues, [StagePool(*stage) for stage in enumerate(clients)])
        else:
            self.orchestrator = Orchestrator(*queues, list(clients), [], [])

    def admit(self, request_id: str) -> None:
        self.orchestrator.request_states[request_id] = OrchestratorRequestState(request_id=request_id)

    def abort(self, *request_ids: str) -> None:
        """As when the client disconnects."""
        asyncio.run(self.start_abort(*request_ids))

    async def start_abort(self, *request_ids: str) -> None:
        message: Any = {"request_ids": list(request_ids)}
        if HAS_POOLS:
            from vllm_omni.engine.messages import AbortRequestMessage

            message = AbortRequestMessage(**message)
        await self.orchestrator._handle_abort(message)
