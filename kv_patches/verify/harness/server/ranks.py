"""The workers of one server. They take turns in this process, and their transport is a queue."""

import contextlib
import copy
import importlib
import importlib.util
import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.worker.gpu.kv_connector import get_kv_connector

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server.device import Stream
from kv_patches.verify.harness.server.model import Layer, ScriptedModel

_NOTHING_TO_DO = ("notify_kv_cache_ready", "get_kv_connector_handshake_metadata")

# Once, and not in each fork of `verify`. vllm-ascend must first patch what they import.
if not importlib.util.find_spec("vllm_ascend"):
    importlib.import_module("vllm.v1.worker.gpu_worker")
    importlib.import_module("vllm.v1.worker.gpu.model_runner")
    if engine.HAS_V1_RUNNER:
        importlib.import_module("vllm.v1.worker.gpu_model_runner")


class ProcessGroup:
    """One rank's view of a process group."""

    device = torch.device("cpu")

    def __init__(self, rank: int, size: int, peers: "list[ProcessGroup]") -> None:
        self.rank = self.rank_in_group = rank
        self.world_size, self.last_rank, self.ranks = size, size - 1, list(range(size))
        self.is_first_rank, self.is_last_rank = rank == 0, rank == size - 1
        self.device_group = self.cpu_group = self
        self.broadcasts: deque[torch.Tensor] = deque()
        self._tensors: deque[dict[str, Any]] = deque()
        self._peers = peers

    def make_sibling_device_group(self, *args: object, **kwargs: object) -> "ProcessGroup":
        return self

    def isend_tensor_dict(self, tensors: dict[str, Any], **options: object) -> list[Any]:
        self._peers[self.rank + 1]._tensors.append({name: each.clone() for name, each in tensors.items()})
        return []

    def irecv_tensor_dict(self, **options: object) -> tuple[dict[str, Any], list[Any], list[Any]]:
        return self._tensors.popleft(), [], []

    def broadcast(self, tensor: torch.Tensor) -> None:
        """The last stage sends its sampled tokens to the others."""
        if self.is_last_rank:
            for peer in self._peers[:-1]:
                peer.broadcasts.append(tensor.clone())
        elif self.broadcasts and self.broadcasts[0].shape == tensor.shape:
            tensor.copy_(self.broadcasts.popleft())
        else:
            raise Fault(
                f"the engine hung: PP stage {self.rank} waits for tokens that the last one does not send"
            )


def _broadcast(tensor: torch.Tensor, src: int, group: ProcessGroup, **options: object) -> None:
    group.broadcast(tensor)


def runners_half(config: Any, cache_config: Any, caches: dict[str, Any]) -> Any:
    """What the V2 runner calls a rank's connector through."""
    offered = {"kv_cache_config": cache_config, "kv_caches_dict": caches, "output_copy_stream": Stream()}
    wanted = offered.keys() & inspect.signature(get_kv_connector).parameters
    return get_kv_connector(config, **{name: offered[name] for name in wanted})


class Rank:
    """A TP rank beside a stage's first. It has a connector of its own, and shares that one's forward pass."""

    place_in_stage = -1
    """Its turn comes before the forward pass, as a synchronous load must, or with 1 after it."""

    def __init__(self, config: Any, stage: ProcessGroup, worker: Any = None) -> None:
        self.config, self.stage, self.worker = config, stage, worker
        self.connector: Any = None
        self._report: Any = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """vLLM keeps a process's groups and its connector in globals."""
        groups = dict.fromkeys(("_TP", "_DP", "_DCP", "_PCP", "_WORLD"), _ALONE) | {"_PP": self.stage}
        before = {name: vars(parallel_state)[name] for name in groups}
        vars(parallel_state).update(groups)
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        broadcast, torch.distributed.broadcast = torch.distributed.broadcast, _broadcast
        try:
            yield
        finally:
            vars(parallel_state).update(before)
            kv_transfer_state._KV_CONNECTOR_AGENT = None
            torch.distributed.broadcast = broadcast

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The worker answers whatever does not need a device."""
        with self.turn():
            if method == "determine_available_memory":
                return 1 << 30
            if method in _NOTHING_TO_DO:
                return None
            return getattr(self if hasattr(self, method) else self.worker, method)(*args, **kwargs)

    def initialize_from_config(self, cache_config: Any) -> None:
        if self.config.kv_transfer_config:
            self.connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, cache_config
            )
            kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        self._start(cache_config)

    def _start(self, cache_config: Any) -> None:
        self._runners_half = runners_half(self.config, cache_config, {})

    def execute_model(self, batch: Any) -> Any:
        self._report = self._runners_half.no_forward(batch)
        return self._report

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._report

    def execute_dummy_batch(self) -> None:
        """It calls no connector."""


_ALONE = ProcessGroup(0, 1, [])


class RunnerRank(Rank):
    """The first TP rank of a PP stage, with the engine's worker and model runner."""

    place_in_stage = 0

    def __init__(self, config: Any, stage: ProcessGroup, setup: engine.Setup) -> None:
        compilation = copy.copy(config.compilation_config)
        compilation.static_forward_context = {}
        super().__init__(engine.changed(config, compilation_config=compilation), stage)
        with self.turn(), set_current_vllm_config(self.config):
            self.model = ScriptedModel(self.config, setup)
            hardware = importlib.import_module(f"{__package__}.{'npu' if setup.npu else 'gpu'}")
            self.worker = hardware.make_worker(self.config, self.model, setup.uses_v2_runner)
        self.runner = self.worker.model_runner
        if not stage.is_first_rank:  # In a server, the profiling run makes them.
            self.runner.intermediate_tensors = self.model.make_empty_intermediate_tensors(setup.token_budget)

    def layers_by_group(self) -> list[tuple[int, Layer]]:
        groups = self.runner.kv_cache_config.kv_cache_groups
        return [
            (at, each)
            for at, group in enumerate(groups)
            for each in self.model.stack
            if each.name in group.layer_names
        ]

    def _start(self, cache_config: Any) -> None:
        self.runner.initialize_kv_cache(cache_config)
        if cache_config.needs_kv_cache_zeroing and hasattr(self.runner, "_init_kv_zero_meta"):
            self.runner._init_kv_zero_meta()

    def execute_model(self, batch: Any) -> Any:
        for layer in self.model.stack:
            layer.written.clear()
        return self.worker.execute_model(batch)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.worker.sample_tokens(grammar_output)

    def execute_dummy_batch(self) -> None:
        """The runner prepares it as on a device, and the layers write nothing."""
        with mock.patch.object(self.model, "is_dummy_run", True):
            self.worker.execute_dummy_batch()


def make_ranks(config: Any, setup: engine.Setup) -> list[Rank]:
    ranks: list[Rank] = []
    stages: list[ProcessGroup] = []
    for index in range(setup.pp):
        stages.append(stage := ProcessGroup(index, setup.pp, stages))
        first = RunnerRank(config, stage, setup)
        ranks += [first, *(Rank(first.config, stage, first.worker) for _ in range(setup.tp - 1))]
    return ranks
