"""A release's own worker, on a scripted model runner. It runs on vLLM 0.10 too."""

import contextlib
import copy
import dataclasses
import importlib.util
import pickle
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.sequence import IntermediateTensors
from vllm.v1 import outputs
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

REPORT_IS_FLAT = hasattr(EMPTY_MODEL_RUNNER_OUTPUT, "finished_sending")
"""In 0.10.0, a report is two fields of the output."""


def report(**fields: Any) -> Any:
    return SimpleNamespace(**fields) if REPORT_IS_FLAT else outputs.KVConnectorOutput(**fields)


def report_of(output: Any) -> Any:
    return output if REPORT_IS_FLAT else output.kv_connector_output


def carrying(carrier: Any, news: Any) -> Any:
    """Puts a report on an output, or on a stage's tensors."""
    for name, value in vars(news).items() if REPORT_IS_FLAT else [("kv_connector_output", news)]:
        setattr(carrier, name, value)
    return carrier


def output(**fields: Any) -> Any:
    """An output without tokens, that has this report."""
    return carrying(copy.copy(EMPTY_MODEL_RUNNER_OUTPUT), report(**fields))


def between_processes(message: Any) -> Any:
    return pickle.loads(pickle.dumps(message))


def step(tokens: int = 1) -> Any:
    return SimpleNamespace(total_num_scheduled_tokens=tokens, num_scheduled_tokens={}, scheduled_new_reqs=[])


class V1Runner:
    """Hands a report over where the V1 runners do. On the last stage it samples within the one call."""

    supports_mm_inputs = False

    def __init__(self, last: bool, pooling: bool = False) -> None:
        self.last, self.is_pooling_model = last, pooling
        self.news = report()
        self.kv_connector_output = None

    def execute_model(self, scheduler_output: Any, intermediate_tensors: Any = None) -> Any:
        news, self.news = self.news, report()
        if not scheduler_output.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT if news == report() else carrying(output(), news)
        if self.last:
            return carrying(dataclasses.replace(output(), req_ids=["sampled"]), news)
        self.kv_connector_output = news
        return carrying(IntermediateTensors({}), news)


class V2Runner:
    """Asks its connector only when it pools, as the V2 runners do from 0.23."""

    is_pooling_model = True

    def __init__(self, last: bool) -> None:
        self.last = last
        self.news = report()
        self.execute_model_state = None

    def execute_model(self, scheduler_output: Any, intermediate_tensors: Any = None) -> Any:
        return None if self.last else IntermediateTensors({})

    def pool(self) -> Any:
        news, self.news = self.news, report()
        return carrying(output(), news)


def pooling_runner(last: bool) -> Any:
    """The V1 runner, on the releases that still have one."""
    has_v1 = importlib.util.find_spec("vllm.v1.worker.gpu_model_runner")
    return V1Runner(last, pooling=True) if has_v1 else V2Runner(last)


def cpu_worker_class() -> Any:
    import vllm
    from vllm.triton_utils import triton

    with contextlib.ExitStack() as stack:
        # In 0.10, this import tunes GPU kernels, which asks for a driver.
        if vllm.__version_tuple__[:2] == (0, 10):
            stack.enter_context(mock.patch.object(triton, "autotune", lambda *_, **__: lambda kernel: kernel))
        from vllm.v1.worker.cpu_worker import CPUWorker
    return CPUWorker


def make_worker(worker_class: Any, runner: Any, driver: bool = True, connector: bool = True) -> Any:
    """It has not been through `__init__`, which opens a device."""
    worker = object.__new__(worker_class)
    worker.vllm_config = mock.MagicMock(kv_transfer_config=object() if connector else None)
    worker.vllm_config.parallel_config.pipeline_parallel_size = 1
    worker.parallel_config = worker.vllm_config.parallel_config
    worker.parallel_config.enable_fault_tolerance = False
    worker.model_runner, worker.is_driver_worker = runner, driver
    worker.use_v2_model_runner = not hasattr(runner, "kv_connector_output")
    worker.profiler = worker.iteration_timer = None
    worker._pp_transport = mock.Mock()  # From 0.35 it carries the hidden states between stages.
    worker._pp_send_work = []
    worker.annotate_profile = lambda scheduler_output: contextlib.nullcontext()
    worker.log_memory_stats = lambda: None
    return worker


@contextlib.contextmanager
def on_stage(worker_class: Any, last: bool) -> Iterator[None]:
    """Stands in for the process groups of a PP stage, in the modules of the class and its bases."""
    group = mock.MagicMock(is_first_rank=True, is_last_rank=last)
    group.isend_tensor_dict.return_value = []
    scripted = {
        "get_pp_group": lambda: group,
        "get_tp_group": lambda: None,
        "get_ascend_config": lambda: SimpleNamespace(msmonitor_use_daemon=False),
        "enable_sp": lambda *_: False,
    }
    with contextlib.ExitStack() as stack:
        for module in {sys.modules[cls.__module__] for cls in worker_class.__mro__}:
            for name in scripted.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, scripted[name]))
        yield


def execute(worker: Any, tokens: int = 1) -> Any:
    with on_stage(type(worker), worker.model_runner.last):
        return worker.execute_model(step(tokens))
