"""The engine core, and the API server's output processor and statistics in front of it."""

import copy
import functools
import inspect
import sys
from typing import Any
from unittest import mock

from vllm.config import set_current_vllm_config
from vllm.v1 import engine as messages
from vllm.v1.engine import core
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server import grammar
from kv_patches.verify.harness.server.device import do_nothing
from kv_patches.verify.harness.server.executor import Executor

_PLANNING = sys.modules[(vars(core).get("plan_kv_cache") or core.get_kv_cache_configs).__module__]
_WITH_STATISTICS = {"log_stats", "collect_stats"} & inspect.signature(OutputProcessor).parameters.keys()


@functools.cache
def _prometheus(draft_tokens: int) -> Any:
    """It takes longer to build than a schedule takes to run."""
    return PrometheusStatLogger(engine.make_config(engine.Setup(draft_tokens=draft_tokens)))


class Server:
    """What `AsyncLLM` and the core's busy loop do, one step at a time."""

    def __init__(self, setup: engine.Setup) -> None:
        config = engine.make_config(setup)
        with (
            set_current_vllm_config(config),
            # These would change the whole process, or refuse a pool that is smaller than the longest context.
            mock.patch.dict(vars(core), freeze_gc_heap=do_nothing, enable_envs_cache=do_nothing),
            mock.patch.dict(vars(_PLANNING), _check_enough_kv_cache_memory=do_nothing),
        ):
            self.core = core.EngineCore(config, functools.partial(Executor, setup=setup), True)
        self.scheduler, self.executor = self.core.scheduler, self.core.model_executor
        grammar.script(self.core.structured_output_manager)
        self._setup = setup
        self._processor = OutputProcessor(None, **dict.fromkeys(_WITH_STATISTICS, True))

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    def add(self, fields: dict[str, Any], receiver: Any) -> Any:
        """`fields` are an `EngineCoreRequest`'s. `receiver.put` gets each output. Returns the `Request`."""
        unused = dict.fromkeys(("mm_features", "lora_request", "cache_salt", "data_parallel_rank"))
        kind = messages.EngineCoreRequest  # Looked up late, since importing vllm-omni rebinds it.
        request = kind(**fields, **unused, external_req_id=fields["request_id"])
        return self.submit(request, receiver)

    def submit(self, request: Any, receiver: Any, parent: Any = None, index: int = 0) -> Any:
        """An `EngineCoreRequest`. One of `n` samples has a `ParentRequest`."""
        self._processor.add_request(request, None, parent, index, receiver)
        added, wave = self.core.preprocess_add_request(copy.deepcopy(request))
        self.core.add_request(added, wave)
        return added

    def abort(self, request_id: str) -> None:
        self.core.abort_requests(self._processor.abort_requests([request_id], internal=True))

    def step(self) -> None:
        by_client, executed = self.core.step_fn()
        self.core.post_step(executed)
        for outputs in (by_client or {}).values():
            statistics = IterationStats() if outputs.outputs else None
            processed = self._processor.process_outputs(outputs.outputs, outputs.timestamp, statistics)
            self.core.abort_requests(processed.reqs_to_abort)
            _prometheus(self._setup.draft_tokens).record(outputs.scheduler_stats, statistics)
