"""The engine core, and the API server's output processor and statistics in front of it."""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from vllm.config import set_current_vllm_config
from vllm.v1 import engine as messages
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import core
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats

from kv_patches.ranks.nan_counts import are_counted
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server import grammar
from kv_patches.verify.harness.server.device import do_nothing
from kv_patches.verify.harness.server.executor import Executor

_PLANNING = sys.modules[(vars(core).get("plan_kv_cache") or core.get_kv_cache_configs).__module__]
_WITH_STATISTICS = {"log_stats", "collect_stats"} & inspect.signature(OutputProcessor).parameters.keys()


@functools.cache
def _prometheus(draft_tokens: int, counts_nans: bool) -> Any:
    """It takes longer to build than a schedule takes to run."""
    return PrometheusStatLogger(engine.make_config(engine.Setup(draft_tokens=draft_tokens)))


def message(fields: dict[str, Any]) -> Any:
    """An `EngineCoreRequest`. Its class is looked up late, since importing vllm-omni rebinds it."""
    unused = dict.fromkeys(("mm_features", "lora_request", "cache_salt", "data_parallel_rank"))
    return messages.EngineCoreRequest(**unused | fields, external_req_id=fields["request_id"])


@contextlib.contextmanager
def unless_the_reset_is_refused() -> Iterator[None]:
    """The engine refuses while a transfer holds blocks. Its caller gets the error, and it runs on."""
    try:
        yield
    except RuntimeError as error:
        if "Failed to reset KV cache" not in str(error):
            raise


class Server:
    """What `AsyncLLM` and the core's busy loop do, one step at a time."""

    is_paused, pauses_ended = False, 0

    def __init__(self, setup: engine.Setup) -> None:
        config = engine.make_config(setup)
        with (
            set_current_vllm_config(config),
            # These would change the whole process, or refuse a pool that is smaller than the longest context.
            mock.patch.dict(vars(core), freeze_gc_heap=do_nothing, enable_envs_cache=do_nothing),
            mock.patch.object(_PLANNING, "_check_enough_kv_cache_memory", do_nothing, create=True),
            mock.patch.object(kv_cache_utils, "NONE_HASH", kv_cache_utils.NONE_HASH),
        ):
            self.core = self._make_core(config, functools.partial(Executor, setup=setup))
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        grammar.script(self.core.structured_output_manager)
        self._setup = setup
        self._processor = OutputProcessor(None, **dict.fromkeys(_WITH_STATISTICS, True))

    def _make_core(self, config: Any, executor: Any) -> Any:
        return core.EngineCore(config, executor, True)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    def add(self, fields: dict[str, Any], receiver: Any) -> Any:
        """`fields` are an `EngineCoreRequest`'s. `receiver.put` gets each output. Returns the `Request`."""
        return self.submit(message(fields), receiver)

    def submit(self, request: Any, receiver: Any, parent: Any = None, index: int = 0) -> Any:
        """An `EngineCoreRequest`. One of `n` samples has a `ParentRequest`."""
        self._processor.add_request(request, None, parent, index, receiver)
        added, wave = self.core.preprocess_add_request(copy.deepcopy(request))
        self.core.add_request(added, wave)
        return added

    def abort(self, request_id: str) -> None:
        self.core.abort_requests(self._processor.abort_requests([request_id], internal=True))

    def operate(self, tick: int) -> None:
        """Only a `LoopServer` has an operator and other DP ranks."""

    def step(self) -> None:
        by_client, executed = self.core.step_fn()
        self.core.post_step(executed)
        for outputs in (by_client or {}).values():
            self._deliver(outputs)

    def _deliver(self, outputs: Any) -> None:
        statistics = IterationStats() if outputs.outputs else None
        # From 0.36 the logprobs of a step's outputs come in one piece.
        packed = {"packed_logprobs": outputs.packed_logprobs} if hasattr(outputs, "packed_logprobs") else {}
        processed = self._processor.process_outputs(outputs.outputs, outputs.timestamp, statistics, **packed)
        self.core.abort_requests(processed.reqs_to_abort)
        _prometheus(self._setup.draft_tokens, are_counted()).record(outputs.scheduler_stats, statistics)
