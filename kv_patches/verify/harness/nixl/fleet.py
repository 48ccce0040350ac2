"""The servers, their clients and the passing of time."""

import concurrent.futures
import contextlib
import functools
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import zmq
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.platforms import current_platform

from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.jobs import Client, Job, job
from kv_patches.verify.harness.nixl import library, ranks
from kv_patches.verify.harness.nixl.network import (
    Host,
    Link,
    Network,
    PostedRead,
    Power,
    SideChannelSocket,
    Timer,
)
from kv_patches.verify.harness.server import executor
from kv_patches.verify.harness.server.core import Server

LEASE_S = 30
STEP_S = 0.01
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
SETUP = Setup(pool=16, prefix_caching=True)

_NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
CONNECTOR = factory.KVConnectorFactory.get_connector_class(KVTransferConfig(**_NIXL))
_WITH_A_CLOCK = (
    CONNECTOR.__module__.removesuffix(".connector"),
    "kv_patches.connectors",
    "kv_patches.scheduler",
    "kv_patches.transfer.handoff",
)


@dataclass
class Caller(Client):
    hand_off: Any = None
    """The `kv_transfer_params` of the answer, as a router gets them."""

    def put(self, output: Any) -> None:
        super().put(output)
        self.hand_off = json.loads(json.dumps(output.kv_transfer_params))

    @property
    def is_right(self) -> bool:
        return self.done and not (self.failed or self.cut_short or self.complaint())


class Writer:
    """The thread of a `NixlPushConnector` worker. It goes round its loop once between two steps."""

    def __init__(self, worker: Any) -> None:
        self.is_stalled, self._worker, self._is_woken = False, worker, False
        worker._push_writer_stop.set()
        worker._push_writer_wake.set()
        worker._push_writer_thread.join()
        worker._push_writer_wake = SimpleNamespace(set=self._wake, wait=bool, clear=bool)

    def _wake(self) -> None:
        self._is_woken = True

    def take_turn(self) -> None:
        worker, ends = self._worker, iter([False, True])
        if not self.is_stalled and (self._is_woken or worker._push_finished_blocks):
            self._is_woken = False
            worker._push_writer_stop = SimpleNamespace(
                is_set=ends.__next__, wait=lambda timeout: None, set=bool
            )
            worker._push_writer_loop()


class Node:
    """One start of one server."""

    def __init__(self, network: Network, host: Host, setup: Setup) -> None:
        self.network, self.host, self.setup = network, host, setup
        network.hosts[host.port] = host
        network.lead = host.clock
        address = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(host.port)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, address))
            make_ranks = functools.partial(ranks.make_ranks, network, host)
            stack.enter_context(mock.patch.object(executor, "make_ranks", make_ranks))
            for module in _modules(_WITH_A_CLOCK[0]):
                if "NixlWrapper" in vars(module):
                    agents = {
                        "NixlWrapper": functools.partial(Link, network, host),
                        "nixl_agent_config": None,
                    }
                    scripted = {
                        "get_kv_cache_layout": lambda: "HND",
                        "check_nixl_version": lambda least: None,
                    }
                    stack.enter_context(mock.patch.dict(vars(module), agents | scripted))
            self.server = Server(setup)
        self.scheduler = self.server.scheduler
        self.connector = _nixl_in(self.scheduler.connector)
        self.workers = [_nixl_in(rank.connector).connector_worker for rank in self.server.executor.ranks]
        self.writers = [Writer(each) for each in self.workers if hasattr(each, "_push_writer_loop")]
        self._unstarted: dict[str, Caller] = {}
        wrap(self.scheduler, "schedule", self._note_starts)

    def _note_starts(self, inner: Callable[[], Any]) -> Any:
        step = inner()
        for new in step.scheduled_new_reqs:
            if caller := self._unstarted.pop(new.req_id, None):
                caller.started_at = new.num_computed_tokens
        return step

    def send(self, work: Job, params: Any = None, **sampling: Any) -> Caller:
        """A prefill server is asked for one token, as by a router."""
        if isinstance(params, dict) and params.get("do_remote_decode"):
            work = replace(work, max_tokens=1)
        caller, fields = Caller(work), work.request(0)
        for name, value in {"extra_args": {"kv_transfer_params": params}, **sampling}.items():
            setattr(fields["sampling_params"], name, value)
        with self._running():
            caller.request = self.server.add(fields | {"arrival_time": self.network.time()}, caller)
        self._unstarted[work.id] = caller
        return caller

    def abort(self, caller: Caller) -> None:
        with self._running():
            self.server.abort(caller.job.id)
        caller.done = caller.cut_short = True

    def step(self) -> None:
        if self.host.power is Power.ON and self.server.has_work:
            with self._running():
                self.server.step()
            self._await_handshakes()
        if self.host.power is Power.ON:
            self._run_timers()
            for writer in self.writers:
                with self._running():
                    self.network.lead += self.host.ranks_clock
                    writer.take_turn()
                self._await_handshakes()

    @property
    def taken_blocks(self) -> int:
        return self.setup.pool - free_blocks(self.scheduler)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self.host.power = Power.FROZEN
        yield
        self.host.power = Power.ON

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """As by `/pause?mode=keep`: the process runs, and the engine does not step."""
        self.server.core.pause_scheduler("keep", clear_cache=False)
        yield
        self.server.core.resume_scheduler()

    def kill(self) -> None:
        self.host.power = Power.OFF
        self.connector.connector_scheduler.shutdown()

    def _run_timers(self) -> None:
        network = self.network
        for timer in [each for each in network.timers if each.host is self.host and each.due <= network.now]:
            network.timers.remove(timer)
            with self._running():
                network.lead += self.host.ranks_clock
                timer.function()

    def _await_handshakes(self) -> None:
        """They run on threads. A callback that is added last runs last."""
        self.network.lead = self.host.clock + self.host.ranks_clock
        for handshake in [
            each for worker in self.workers for each in list(worker._handshake_futures.values())
        ]:
            ended: concurrent.futures.Future[object] = concurrent.futures.Future()
            handshake.add_done_callback(ended.set_result)
            ended.result(60)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self.network.lead, self.network.running = self.host.clock, self.host
        try:
            yield
        except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [each for each in frames if "/vllm/" in each.filename] or frames
            raise Fault(
                f"the engine died in {Path(place[-1].filename).name}, at `{place[-1].line}`"
            ) from error


class Fleet(contextlib.ExitStack):
    def __init__(self, real_library: bool = library.IS_INSTALLED) -> None:
        """A real agent takes a while to start, so a test of many fleets does without."""
        super().__init__()
        self.network = Network(real_library)
        self.nodes: list[Node] = []
        self._others = 0
        for module in _modules(*_WITH_A_CLOCK):
            if "time" in vars(module):
                self.enter_context(mock.patch.object(module, "time", self.network))
            if "Timer" in vars(module):
                self.enter_context(mock.patch.object(module, "Timer", functools.partial(Timer, self.network)))
        for scripted in (
            mock.patch.object(SideChannelSocket, "network", self.network, create=True),
            mock.patch.object(zmq.Context, "_socket_class", SideChannelSocket),
            # The lease of 0.18 and 0.21.
            mock.patch.dict(os.environ, VLLM_NIXL_ABORT_REQUEST_TIMEOUT=str(LEASE_S)),
            # In place of --disable-hybrid-kv-cache-manager, which 0.18's MultiConnector asks for.
            mock.patch.object(factory, "supports_hma", lambda connector: True),
            # On a CPU, a worker would pin this process to one core.
            mock.patch.multiple(
                type(current_platform), create=True, discover_numa_topology=list, set_device=staticmethod(id)
            ),
        ):
            self.enter_context(scripted)
        self.callback(self._stop)

    def start(
        self,
        role: str,
        setup: Setup = SETUP,
        host: Host | None = None,
        beside: Sequence[dict[str, Any]] | None = None,
        extra: dict[str, Any] | None = None,
        **transfer: Any,
    ) -> Node:
        """`beside` puts NIXL under a `MultiConnector`, before these. `transfer` is `KVTransferConfig`'s."""
        config = {**_NIXL, "kv_role": role, "kv_connector_extra_config": extra or {}}
        config["kv_connector"] = transfer.pop("kv_connector", config["kv_connector"])
        if beside is not None:
            children = {"connectors": [config, *beside]}
            config = {**config, "kv_connector": "MultiConnector", "kv_connector_extra_config": children}
        self.nodes.append(Node(self.network, host or Host(), replace(setup, transfer=config | transfer)))
        return self.nodes[-1]

    def restart(self, node: Node, **changes: Any) -> Node:
        """On the same port, with a clock that has started anew. `changes` are to its `Setup`."""
        node.kill()
        host = Host(node.host.port, clock=1 - self.network.now)
        self.nodes.append(Node(self.network, host, replace(node.setup, **changes)))
        return self.nodes[-1]

    def step(self, seconds: float = STEP_S) -> None:
        self.network.now += seconds
        for node in self.nodes:
            node.step()
            self.network.deliver()

    def run(self, until: Callable[[], object], steps: int = 100) -> bool:
        """Hardly any time passes."""
        for _ in range(steps):
            if until():
                break
            self.step()
        return bool(until())

    def wait(self, seconds: float, until: Callable[[], object] = bool) -> None:
        """A step every second."""
        end = self.network.now + seconds
        while self.network.now < end and not until():
            self.step(min(1, end - self.network.now))

    def ask(self, node: Node, work: Job, params: Any = None, **sampling: Any) -> Caller:
        """Sends it, and runs until it has its answer or seems to hang."""
        caller = node.send(work, params, **sampling)
        self.run(lambda: caller.done)
        return caller

    def posted_reads(self, count: int = 1) -> list[PostedRead]:
        """Runs until so many are under way, which takes a frozen server or a congested network."""
        if not self.run(lambda: len(self.network.reads) >= count):
            raise Fault(f"{len(self.network.reads)} of {count} reads were posted")
        return list(self.network.reads)

    def through(self, prefill: Node, decode: Node, work: Job) -> Caller:
        return self.ask(decode, work, self.ask(prefill, work, REMOTE_DECODE).hand_off)

    def overwrite(self, node: Node) -> None:
        """Other requests use each free block. The first makes stock 0.18 step, and so free what is due."""
        for is_first in (True, False):
            self._others += 1
            tokens = 1 if is_first else (node.setup.pool - node.taken_blocks - 1) * node.setup.block_size + 1
            self.ask(
                node, job(f"other{self._others}", 0, 1, prompt=(self._others % 100, *[99] * (tokens - 1)))
            )

    def check_drained(self, within_s: float = 0) -> None:
        living = [node for node in self.nodes if node.host.power is Power.ON]
        self.wait(within_s, lambda: not any(node.taken_blocks for node in living))
        self.run(lambda: not any(node.server.has_work for node in living), steps=20)
        for node in living:
            if node.taken_blocks and not node.server.has_work:
                self.overwrite(node)
            if node.taken_blocks or node.scheduler.requests:
                role = node.scheduler.vllm_config.kv_transfer_config.kv_role
                raise Fault(f"{node.taken_blocks} of the {role}'s {node.setup.pool} blocks are still taken")

    def _stop(self) -> None:
        for node in self.nodes:
            node.kill()
            for worker in node.workers:
                worker.shutdown()
                worker.shutdown = lambda: None  # Its finalizer would do it again.


def _modules(*prefixes: str) -> list[Any]:
    return [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]


def _nixl_in(connector: Any) -> Any:
    children = vars(connector).get("_connectors", [connector])
    return next(each for each in children if type(each).__module__ == CONNECTOR.__module__)
