"""The multiprocess executor, with the ranks in this process.

Calls and answers are pickled. A call runs only when the engine core waits for its answer or a later
one, which is as late as a real one can.
"""

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput

from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.server.ranks import RunnerRank, make_ranks


class _Call(Future[Any]):
    def __init__(self, run: Callable[[], Any], queue: "deque[_Call]") -> None:
        super().__init__()
        self._run, self._queue = run, queue
        queue.append(self)

    def result(self, timeout: float | None = None) -> Any:
        while not self.done():
            first = self._queue.popleft()
            first.set_result(first._run())
        return super().result()


class Executor(MultiprocExecutor):
    def __init__(self, vllm_config: Any, setup: Setup) -> None:
        self.ranks = make_ranks(vllm_config, setup)
        self.stages = [rank for rank in self.ranks if isinstance(rank, RunnerRank)]
        self.output_rank = self.ranks.index(self.stages[-1])
        self.around_step: Callable[[Callable[[], Any], Any], Any] = lambda run, batch: run()
        self.forwards = 0
        """The forward passes that the engine core has asked for, dummy ones too."""
        self._calls: deque[_Call] = deque()
        super().__init__(vllm_config)

    def _init_executor(self) -> None:
        """The ranks are there already."""

    def register_failure_callback(self, callback: object) -> None:
        """A rank's error comes out of the engine core's step."""

    def shutdown(self) -> None:
        """There is no process to end."""

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        for rank, cache_config in zip(self.ranks, kv_cache_configs, strict=True):
            with set_current_vllm_config(rank.config):
                rank.call("initialize_from_config", cache_config)

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        unique_reply_rank: int | None = None,
        kv_output_aggregator: Any = None,
        **other_aggregators: object,
    ) -> Any:
        message = pickle.dumps((args, kwargs or {}))
        has_tokens = method == "execute_model" and args[0].total_num_scheduled_tokens > 0
        self.forwards += has_tokens or method == "execute_dummy_batch"

        def run() -> Any:
            if method == "execute_model":
                answers = self.around_step(lambda: self._ask(method, message), args[0])
            else:
                answers = self._ask(method, message)
            if kv_output_aggregator is not None:
                return kv_output_aggregator.aggregate(answers, output_rank=unique_reply_rank or 0)
            return answers if unique_reply_rank is None else answers[unique_reply_rank]

        call = _Call(run, self._calls)
        return call if non_block else call.result()

    def _ask(self, method: str, message: bytes) -> list[Any]:
        # The last stage samples first.
        order = sorted(self.ranks, key=lambda rank: (rank.stage.rank, rank.place_in_stage))
        answers = {}
        for rank in reversed(order) if method == "sample_tokens" else order:
            args, kwargs = pickle.loads(message)
            answer = rank.call(method, *args, **kwargs)
            if isinstance(answer, AsyncModelRunnerOutput):
                answer = answer.get_output()
            answers[rank] = pickle.loads(pickle.dumps(answer))
        for rank in self.stages:
            if rank.stage.broadcasts:
                raise Fault(
                    f"the engine hung: PP stage {rank.stage.rank} skips tokens that the last one sends"
                )
        return [answers[rank] for rank in self.ranks]
