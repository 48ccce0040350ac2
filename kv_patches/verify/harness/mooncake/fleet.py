"""The servers, the two legs of a request, and the passing of time."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from types import SimpleNamespace
from typing import Any
from unittest import mock

import httpx
import zmq.asyncio
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.mooncake.network import (
    LoopEvent,
    MemoryEngine,
    MooncakeNetwork,
    QueueContext,
    make_bootstrap_server,
)
from kv_patches.verify.harness.mooncake.ranks import CacheShape, MooncakeRank
from kv_patches.verify.harness.reports import stages

TIMEOUT_S = 480
STEP_S = 0.01
SETUP = engine.Setup(pool=24, block_size=4, async_scheduling=False, prefix_caching=True, max_running=64)
TWO_HEADS = CacheShape()


class LegResult(Enum):
    WAITS = "waits"
    RIGHT = "is answered from its own KV"
    WRONG = "is answered from wrong KV"
    ERROR = "ends with an error"
    ABORTED = "is aborted"


@dataclass
class Leg:
    server: "MooncakeServer"
    request: Any
    result: LegResult = LegResult.WAITS
    has_read_wrong_kv: bool = False

    def abort(self) -> None:
        if self.result is LegResult.WAITS:
            self.result = LegResult.ABORTED
            self.server.abort(self.request.request_id)


def prompt(number: int, length: int = 10) -> list[int]:
    """It shares no prefix with that of another number."""
    return [number % 100 + 10, number // 100 + 10, *(10 + at % 100 for at in range(length - 2))]


class MooncakeServer(Driver):
    """One start of one server."""

    def __init__(self, network: MooncakeNetwork, setup: engine.Setup, shape: CacheShape, port: int) -> None:
        super().__init__(setup)
        assert setup.transfer
        self.network, self.shape, self.port, self.engine_id = (
            network,
            shape,
            port,
            setup.transfer["engine_id"],
        )
        self.transport, self.is_running = MemoryEngine(), True
        self.legs: dict[str, Leg] = {}
        network.bootstrap_servers[port] = make_bootstrap_server(port)
        places = [(tp, pp) for pp in range(setup.pp) for tp in range(setup.tp)]
        self.ranks = [MooncakeRank(setup, shape, tp, pp, port, self.transport) for tp, pp in places]
        self._aggregator = KVOutputAggregator(len(self.ranks))

    def send(self, tokens: list[int], max_tokens: int = 1, **params: Any) -> Leg:
        name, sampling = (
            f"{self.port}-{len(self.legs)}",
            {"extra_args": {"kv_transfer_params": params or None}},
        )
        self.legs[name] = Leg(self, self.add_request(name, tokens, max_tokens, sampling=sampling))
        return self.legs[name]

    def prefill(self, transfer_id: str, tokens: list[int]) -> Leg:
        return self.send(tokens, do_remote_decode=True, do_remote_prefill=False, transfer_id=transfer_id)

    def decode(self, transfer_id: str, tokens: list[int], source: "MooncakeServer") -> Leg:
        where = {
            "remote_engine_id": source.engine_id,
            "remote_bootstrap_addr": f"http://127.0.0.1:{source.port}",
        }
        return self.send(tokens, 2, do_remote_prefill=True, transfer_id=transfer_id, **where)

    @property
    def taken_blocks(self) -> int:
        return self.setup.pool - engine.free_blocks(self.scheduler)

    def step(self) -> None:
        step, outputs = self.scheduler.schedule(), []
        for rank in self.ranks:
            rank.connector.bind_connector_metadata(stages.between_processes(step.kv_connector_metadata))
            rank.connector.start_load_kv(None)
        sampled = [self._forward(self.legs[name], count) for name, count in step.num_scheduled_tokens.items()]
        for rank in self.ranks:
            outputs.append(stages.carrying(stages.output(), _report(rank.connector, step.finished_req_ids)))
            rank.connector.clear_connector_metadata()
        report = self._aggregator.aggregate(outputs).kv_connector_output
        for output in self.end_step(step, report, sampled_token_ids=sampled):
            leg = self.legs[output.request_id]
            if output.finish_reason is not None and leg.result is LegResult.WAITS:
                answered = LegResult.WRONG if leg.has_read_wrong_kv else LegResult.RIGHT
                leg.result = LegResult.ERROR if str(output.finish_reason) == "error" else answered

    def _forward(self, leg: Leg, count: int) -> list[int]:
        request = leg.request
        [table] = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        tokens, end = list(request.all_token_ids), request.num_computed_tokens
        for rank in self.ranks:
            leg.has_read_wrong_kv |= not rank.holds(table, tokens, range(end - count))
            rank.compute(table, tokens, range(end - count, end))
        return [9] if end == len(tokens) else []

    def kill(self, vanishes: bool = False) -> None:
        """A host that `vanishes` does not even refuse connections."""
        self.is_running, self.transport.fails = False, lambda: True
        self.network.bootstrap_servers.pop(self.port, None)
        for rank in self.ranks:
            address = f"tcp://127.0.0.1:{rank.worker.side_channel_port}"
            if vanishes:
                self.network.vanished.add(address)
            if address in self.network.routers:
                self.network.routers[address].close()


def _report(connector: Any, finished: set[str]) -> Any:
    if hasattr(connector, "get_transfer_results"):
        results = connector.get_transfer_results(finished)
        fields = {
            name: getattr(results, name)
            for name in ("finished_sending", "finished_recving", "failed_recving")
        }
    else:
        fields = dict(
            zip(("finished_sending", "finished_recving"), connector.get_finished(finished), strict=True)
        )
    return stages.report(**fields, invalid_block_ids=connector.get_block_ids_with_load_errors())


def _with(original: Any, **changes: Any) -> Any:
    return SimpleNamespace(**vars(original) | changes)


class MooncakeFleet(contextlib.ExitStack):
    def __init__(self, shape: CacheShape = TWO_HEADS, policy: str = "fail", is_child: bool = False) -> None:
        """`is_child` puts each connector under a `MultiConnector`."""
        super().__init__()
        self.network, self.shape, self._policy, self._is_child = MooncakeNetwork(), shape, policy, is_child
        self.servers: list[MooncakeServer] = []
        loop = self.loop = self.network.loop
        client = functools.partial(httpx.AsyncClient, transport=httpx.MockTransport(self.network.serve_http))
        scripted = {
            "asyncio": _with(asyncio, new_event_loop=lambda: loop, run_coroutine_threadsafe=loop.run_at_once),
            "time": _with(module.time, perf_counter=loop.time),
            "threading": _with(module.threading, Event=lambda: LoopEvent(loop)),
            "httpx": _with(httpx, AsyncClient=client),
            "_async_loop": id,
            "should_launch_bootstrap_server": lambda config: False,
            "_SEND_EXPIRY_CHECK_INTERVAL_S": 10,
        }
        for patcher in (
            mock.patch.dict(vars(module), scripted),
            mock.patch.dict(vars(envs), VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT=TIMEOUT_S),
            mock.patch.object(QueueContext, "network", self.network, create=True),
            mock.patch.object(zmq.asyncio, "Context", QueueContext),
            mock.patch.object(asyncio, "open_connection", self.network.open_connection),
            mock.patch("torch.accelerator.current_device_index", lambda: 0),
            # In place of --disable-hybrid-kv-cache-manager, which 0.18 asks for.
            mock.patch.object(factory, "supports_hma", lambda connector: True),
        ):
            self.enter_context(patcher)
        self.callback(self._stop)

    def start(self, role: str, **changes: Any) -> MooncakeServer:
        """`changes` are to `SETUP`."""
        return self._start(role, replace(SETUP, **changes), next(self.network.numbers), str(uuid.uuid4()))

    def restart(self, server: MooncakeServer, keeps_id: bool = False, **changes: Any) -> MooncakeServer:
        """A prefill server, with the same bootstrap address."""
        if server.is_running:
            server.kill()
        engine_id = server.engine_id if keeps_id else str(uuid.uuid4())
        return self._start("kv_producer", replace(server.setup, **changes), server.port, engine_id)

    def _start(self, role: str, setup: engine.Setup, port: int, engine_id: str) -> MooncakeServer:
        config: dict[str, Any] = {"kv_connector": "MooncakeConnector", "kv_role": role}
        if self._is_child:
            config = config | {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": {"connectors": [config]},
            }
        setup = replace(
            setup, transfer=config | {"engine_id": engine_id, "kv_load_failure_policy": self._policy}
        )
        self.servers.append(MooncakeServer(self.network, setup, self.shape, port))
        return self.servers[-1]

    def step(self, seconds: float = STEP_S) -> None:
        self.loop.advance(seconds)
        for server in self.servers:
            # Stock 0.18 sleeps while it holds blocks. Here other traffic is taken to wake it.
            if server.is_running and (server.scheduler.has_requests() or server.scheduler.requests):
                server.step()

    def wait(self, seconds: float, until: Callable[[], object] = bool) -> bool:
        """Steps become rarer as time passes."""
        start = self.loop.time()
        while not until() and (passed := self.loop.time() - start) < seconds:
            self.step(min(max(STEP_S, passed / 3), seconds - passed + STEP_S))
        return bool(until())

    def result(self, leg: Leg, within_s: float = 1) -> LegResult:
        self.wait(within_s, lambda: leg.result is not LegResult.WAITS)
        return leg.result

    def through(self, prefill: MooncakeServer, decode: MooncakeServer, number: int) -> LegResult:
        """Both legs at once, as a router sends them."""
        prefill.prefill(f"transfer{number}", prompt(number))
        return self.result(decode.decode(f"transfer{number}", prompt(number), prefill))

    def overwrite(self, server: MooncakeServer) -> None:
        """Other requests use each free block. One large one could block the queue for want of room."""
        free = server.setup.pool - server.taken_blocks
        for used in range(0, free, 6):
            server.send(prompt(1000 + len(server.legs), min(6, free - used) * server.setup.block_size - 1))
        server.step()

    def check_drained(self, within_s: float = 1) -> None:
        living = [server for server in self.servers if server.is_running]
        if not self.wait(within_s, lambda: all(server.is_idle for server in living)):
            server = next(server for server in living if not server.is_idle)
            role = server.scheduler.vllm_config.kv_transfer_config.kv_role
            raise Fault(
                f"{server.taken_blocks} of the {role}'s blocks are still taken after {within_s:.0f} s"
            )

    def _stop(self) -> None:
        # A sender takes its cancellation for the end of one pull, unless it is waiting for the next.
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.advance()
        self.loop.close()
