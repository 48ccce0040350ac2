"""Two servers with both halves of vllm-ascend's `MooncakeLayerwiseConnector`, and their ZMQ sockets.

The proxy, the transfer engine and the forward pass are scripted. A token's KV is its id.
"""

import contextlib
import ctypes
import dataclasses
import importlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any
from unittest import mock

import msgspec
import torch
import zmq
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.dcp.copy_engine import ScriptedBinding
from kv_patches.verify.harness.handoff.ascend import CLASSES, FOLDER, AscendScheduling
from kv_patches.verify.harness.handoff.pairs import deaths_as_faults
from kv_patches.verify.harness.host import free_ports
from kv_patches.verify.harness.reports import stages
from kv_patches.verify.harness.reports.decoder import only_rank, poll

NAME = "MooncakeLayerwiseConnector"
LAYERS = ("model.layers.0.attn", "model.layers.1.attn")
HOST = "127.0.0.1"
_SUFFIX = "-12345678"
module: Any = importlib.import_module(f"{FOLDER}.{CLASSES[NAME][0]}")


class Wire(ScriptedBinding):
    """Stands for every rank's transfer engine. A server that starts gets a new port, as with Mooncake."""

    def __init__(self) -> None:
        self.servers: dict[str, LayerwiseServer] = {}
        self.is_broken: Callable[[LayerwiseServer], bool] = lambda server: False
        """Asked at each write, with the server that is written to."""
        self._port = 0

    def get_rpc_port(self) -> int:
        self._port += 1
        return self._port

    def batch_transfer_sync_write(
        self, session: str, sources: Sequence[int], destinations: Sequence[int], lengths: Sequence[int]
    ) -> int:
        if session not in self.servers or self.is_broken(self.servers[session]):
            return -1

        def copy() -> int:
            for source, destination, length in zip(sources, destinations, lengths, strict=True):
                ctypes.memmove(destination, source, length)
            return 0

        return self.over_the_path(copy)


class LayerwiseServer(AscendScheduling):
    def __init__(self, role: str, wire: Wire, setup: engine.Setup, **transfer: Any) -> None:
        transfer = {"kv_port": free_ports(1), **transfer}
        with mock.patch.object(module, "get_ip", lambda: HOST):
            super().__init__(NAME, role, dataclasses.replace(setup, transfer=transfer))
        self.half.executor = SimpleNamespace(submit=_at_once)
        shape = setup.pool + 1, setup.block_size, 1, 1
        self.caches = {layer: (torch.full(shape, -1.0), torch.full(shape, -1.0)) for layer in LAYERS}
        self.rank = self._start_rank(wire)
        self.worker = self.rank.connector_worker
        self._wire, self._session = wire, f"{HOST}:{self.worker.te_rpc_port}"
        wire.servers[self._session] = self
        self._aggregator = KVOutputAggregator(1)
        self.endings: dict[str, str] = {}
        """For each request, "right", "wrong" or "error"."""
        self.computed = 0
        self.suffix = _SUFFIX
        """What the API server adds to the id of the next request."""
        self.waits_for_writes = True
        """Whether each step ends only when the rank's thread has written its layers."""
        self._in_flight: list[tuple[Any, dict[str, bool], list[list[int]]]] = []

    def _start_rank(self, wire: Wire) -> Any:
        config, caches = self.scheduler.vllm_config, engine.make_cache_config(self.setup)
        caches.kv_cache_groups = [engine.cache_group(LAYERS, self.setup.block_size)]
        settings = SimpleNamespace(pd_head_ratio=1, num_head_replica=1)
        with (
            only_rank(
                module,
                config,
                get_ascend_config=lambda: settings,
                get_ip=lambda: HOST,
                global_te=wire.as_global_engine(),
                TransferEngine=object,
                inject_qos=mock.Mock(),
                get_world_group=lambda: SimpleNamespace(local_rank=0),
            ),
            mock.patch.object(config.model_config, "get_num_layers", lambda parallel: len(LAYERS)),
            mock.patch.object(module.torch, "device"),
        ):
            rank = module.MooncakeLayerwiseConnector(config, KVConnectorRole.WORKER, caches)
            rank.register_kv_caches(self.caches)
        return rank

    def add(self, name: str, prompt: Sequence[int], params: Any, max_tokens: int = 1) -> Any:
        sampling = {"extra_args": {"kv_transfer_params": params}}
        return self.add_request(name + self.suffix, prompt, max_tokens, sampling=sampling)

    def ask(self, name: str, prompt: Sequence[int]) -> Any:
        """As a decode server. Returns what it has sent to the proxy."""
        self.add(name, prompt, {"do_remote_prefill": True, "metaserver": "scripted"})
        self.run(1)
        return json.loads(json.dumps(self.half._access_metaserver.call_args.kwargs["message"]))

    def run(self, steps: int = 8) -> dict[str, str]:
        with deaths_as_faults():
            for _ in range(steps):
                self._step()
        return self.endings

    def _step(self) -> None:
        step = self.scheduler.schedule()
        self.rank.bind_connector_metadata(step.kv_connector_metadata)
        self.rank.start_load_kv(None)
        is_right = {name: self._compute(name, count) for name, count in step.num_scheduled_tokens.items()}
        if is_right and self.worker.kv_send_layer_thread:
            for layer in LAYERS:
                self.rank.save_kv_layer(layer, self.caches[layer], mock.MagicMock())
            if self.waits_for_writes:
                self.drain()
        requests = [self.scheduler.requests[name] for name in is_right]
        sampled = [[0] * (each.num_computed_tokens >= each.num_tokens) for each in requests]
        self._in_flight.append((step, is_right, sampled))
        if len(self._in_flight) > self.setup.async_scheduling:
            self._land(*self._in_flight.pop(0))

    def drain(self) -> None:
        _drain(self.worker.kv_send_layer_thread)

    def _land(self, step: Any, is_right: dict[str, bool], sampled: list[list[int]]) -> None:
        merged = self._aggregator.aggregate([stages.carrying(stages.output(), poll(self.rank))])
        for output in self.end_step(step, merged.kv_connector_output, sampled_token_ids=sampled):
            ending = "right" if is_right.get(output.request_id) else "wrong"
            is_error = str(output.finish_reason) == "error"
            self.endings[output.request_id[: -len(_SUFFIX)]] = "error" if is_error else ending

    def _compute(self, request_id: str, count: int) -> bool:
        """Whether all the KV that the request reads is its own."""
        request = self.scheduler.requests[request_id]
        [table], end = self.scheduler.kv_cache_manager.get_block_ids(request_id), request.num_computed_tokens
        # A step that overlaps the last one reads the token which that one samples.
        size, tokens = self.setup.block_size, torch.tensor([*request.all_token_ids, 0][:end]).float()
        slots = [table[position // size] * size + position % size for position in range(end)]
        flat = [tensor.view(-1) for tensors in self.caches.values() for tensor in tensors]
        for tensor in flat:
            tensor[slots[end - count :]] = tokens[end - count :]
        self.computed += count
        return all(torch.equal(tensor[slots], tokens) for tensor in flat)

    def signal(self, *message: object) -> None:
        """To this decode rank, as a prefill rank sends it."""
        with zmq.Context.instance().socket(zmq.REQ) as socket:
            socket.connect(f"tcp://{HOST}:{self.worker.handshake_port}")
            socket.send(msgspec.msgpack.encode(message))
            socket.poll(1000)

    def close(self) -> None:
        """The connector's threads have no way to stop, and outlive every exception but `SystemExit`."""
        if not self._wire.servers.pop(self._session, None):
            return
        stop = mock.Mock(side_effect=SystemExit)
        with mock.patch("threading.excepthook", threading.__excepthook__):
            if thread := self.worker.kv_send_layer_thread:
                thread._handle_request = stop
                thread.send_queue.put(None)
            else:
                thread = self.worker.kv_recv_layer_thread
                thread.update_done_task = thread.update_task = stop
                with zmq.Context.instance().socket(zmq.REQ) as socket:
                    socket.connect(f"tcp://{HOST}:{self.worker.handshake_port}")
                    socket.send(msgspec.msgpack.encode((module.DONE_SENDING_MSG, "", 1, "")))
            thread.join(5)
        # Each handshake leaves a context open, and the collector would hang on it.
        for socket, _ in self.worker.remote_poller.sockets:
            socket.context.destroy(linger=0)


def _at_once(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """A scripted proxy keeps its call open by returning a `Future`."""
    if not isinstance(call := function(*args, **kwargs), Future):
        (call := Future[None]()).set_result(None)
    return call


def _drain(writer: Any) -> None:
    """Before 0.26 the thread marks no task as done, so one more task shows that the others are."""
    reached = threading.Event()
    handle, last = writer._handle_request, object()
    with mock.patch.object(
        writer, "_handle_request", lambda task: reached.set() if task is last else handle(task)
    ):
        writer.send_queue.put(last)
        if not reached.wait(30):
            raise TimeoutError("the prefill rank is still writing after 30 s")


class LayerwiseFleet:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.wire, self._stack = Wire(), stack

    def start(
        self, role: str, token_budget: int = 256, prefix_caching: bool = False, **transfer: Any
    ) -> LayerwiseServer:
        setup = engine.Setup(async_scheduling=False, token_budget=token_budget, prefix_caching=prefix_caching)
        return self.start_with(role, setup, **transfer)

    def start_with(self, role: str, setup: engine.Setup, **transfer: Any) -> LayerwiseServer:
        server = LayerwiseServer(role, self.wire, setup, **transfer)
        self._stack.callback(server.close)
        return server


@contextlib.contextmanager
def fleet() -> Iterator[LayerwiseFleet]:
    with contextlib.ExitStack() as stack:
        yield LayerwiseFleet(stack)
