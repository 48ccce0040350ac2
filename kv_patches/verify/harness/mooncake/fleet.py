"""The servers, the two legs of a request, and the passing of time."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum
from types import SimpleNamespace
from typing import Any
from unittest import mock

import httpx
import zmq.asyncio
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.jobs import Client, Job
from kv_patches.verify.harness.mooncake.network import (
    LoopEvent,
    MooncakeNetwork,
    QueueContext,
    make_bootstrap_server,
)
from kv_patches.verify.harness.mooncake.ranks import CacheShape, MooncakeRank, make_ranks
from kv_patches.verify.harness.mooncake.transport import DataPath
from kv_patches.verify.harness.server import executor
from kv_patches.verify.harness.server.core import Server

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


class Leg(Client):
    def __init__(self, server: "MooncakeServer", job: Job) -> None:
        super().__init__(job)
        self.server = server
        self.loaded_tokens = 0
        """The prompt tokens that it did not compute, since it had loaded them or found them in the cache."""

    @property
    def result(self) -> LegResult:
        if self.complaint():
            return LegResult.WRONG
        if not self.done:
            return LegResult.WAITS
        return LegResult.ERROR if self.failed else LegResult.ABORTED if self.cut_short else LegResult.RIGHT

    def abort(self) -> None:
        if not self.done:
            self.server.abort(self.job.id)
            self.done = self.cut_short = True


def prompt(number: int, length: int = 10) -> list[int]:
    """It shares no prefix with that of another number."""
    return [number % 100 + 10, number // 100 + 10, *(10 + at % 100 for at in range(length - 2))]


class MooncakeServer:
    """One start of one server."""

    def __init__(self, network: MooncakeNetwork, setup: engine.Setup, shape: CacheShape, port: int) -> None:
        assert setup.transfer
        self.network, self.setup, self.shape, self.port = network, setup, shape, port
        self.engine_id = setup.transfer["engine_id"]
        self.transport, self.is_running = DataPath(network), True
        self.legs: dict[str, Leg] = {}
        network.bootstrap_servers[port] = make_bootstrap_server(port)
        places = [(tp, pp) for pp in range(setup.pp) for tp in range(setup.tp)]
        self.ranks = [MooncakeRank(setup, shape, tp, pp, port, self.transport) for tp, pp in places]
        with mock.patch.object(executor, "make_ranks", functools.partial(make_ranks, self.ranks)):
            self.server = Server(setup)
        self.scheduler = self.server.scheduler
        self.server.executor.around_step = self._count_loaded_tokens

    def _count_loaded_tokens(self, run: Callable[[], Any], batch: Any) -> Any:
        for new in batch.scheduled_new_reqs:
            if (leg := self.legs.get(new.req_id)) and not leg.stream:
                leg.loaded_tokens = new.num_computed_tokens
        return run()

    def send(self, tokens: list[int], max_tokens: int = 1, **params: Any) -> Leg:
        name = f"{self.port}-{len(self.legs)}"
        leg = self.legs[name] = Leg(self, Job(name, tuple(tokens), max_tokens))
        fields: dict[str, Any] = leg.job.request(0) | {"arrival_time": self.network.loop.time()}
        fields["sampling_params"].extra_args = {"kv_transfer_params": params or None}
        leg.request = self.server.add(fields, leg)
        return leg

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

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.requests or self.taken_blocks)

    def abort(self, request_id: str) -> None:
        self.server.abort(request_id)

    def step(self) -> None:
        """As many steps as a batch takes to come back."""
        for _ in range(self.setup.pp + self.setup.async_scheduling):
            if self.is_running and self.server.has_work:
                self.server.step()

    def pause(self) -> None:
        """As `/pause?mode=keep&clear_cache=false` does."""
        self.server.core.pause_scheduler("keep", False)

    def resume(self) -> None:
        self.server.core.resume_scheduler()

    def forget_connections(self, resets: bool = False) -> None:
        """Those that decode ranks have to this server's workers become half open."""
        for address in self._addresses():
            if address in self.network.routers:
                self.network.routers[address].forget_connections(resets)

    def kill(self, vanishes: bool = False, has_sidecar: bool = False) -> None:
        """A host that `vanishes` does not even refuse connections, and a mesh's sidecar accepts them."""
        self.is_running, self.transport.is_dead = False, True
        self.network.bootstrap_servers.pop(self.port, None)
        for address in self._addresses():
            if vanishes:
                self.network.vanished.add(address)
            if has_sidecar:
                self.network.behind_sidecars.add(address)
            if address in self.network.routers:
                self.network.routers[address].close()

    def _addresses(self) -> Iterator[str]:
        return (f"tcp://127.0.0.1:{rank.worker.side_channel_port}" for rank in self.ranks)


def _with(original: Any, **changes: Any) -> Any:
    return SimpleNamespace(**vars(original) | changes)


class MooncakeFleet(contextlib.ExitStack):
    def __init__(
        self,
        shape: CacheShape = TWO_HEADS,
        policy: str = "fail",
        is_child: bool = False,
        protocol: str = "rdma",
    ) -> None:
        """`is_child` puts each connector under a `MultiConnector`."""
        super().__init__()
        self.network, self.shape, self._policy, self._is_child = MooncakeNetwork(), shape, policy, is_child
        self.extra = {"mooncake_protocol": protocol}
        """The `kv_connector_extra_config` of the servers that are started from now on."""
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
        config["kv_connector_extra_config"] = dict(self.extra)
        if self._is_child:
            config = config | {
                "kv_connector": "MultiConnector",
                "kv_connector_extra_config": {"connectors": [config]},
            }
        if setup.pp > 2 and setup.uses_v2_runner:
            # Without it, the V2 runner can give wrong tokens on three stages, with no connector at all.
            setup = replace(setup, async_scheduling=True)
        setup = replace(
            setup, transfer=config | {"engine_id": engine_id, "kv_load_failure_policy": self._policy}
        )
        self.servers.append(MooncakeServer(self.network, setup, self.shape, port))
        return self.servers[-1]

    def step(self, seconds: float = STEP_S) -> None:
        self.loop.advance(seconds)
        for server in self.servers:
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

    def overwrite(self, server: MooncakeServer) -> list[Leg]:
        """Other requests use each free block. One large one could block the queue for want of room."""
        free, legs = server.setup.pool - server.taken_blocks, []
        for used in range(0, free, 6):
            length = min(6, free - used) * server.setup.block_size - 1
            legs.append(server.send(prompt(1000 + len(server.legs), length)))
        server.step()
        return legs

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
