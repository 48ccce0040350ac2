"""Runs scripted clients and a scripted peer against a `Server`, and judges what happens.

`run` raises `Fault` unless each stream equals the same request run alone, handed-off blocks hold the
prompt, no block is freed or written under a transfer, a failed load ends as the policy says,
everything finishes and nothing leaks.
"""

import random
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.v1.engine.parallel_sampling import ParentRequest

from kv_patches.verify import Fault
from kv_patches.verify.harness import alone, peer
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.jobs import Client, Job, job
from kv_patches.verify.harness.schedulers import Variant
from kv_patches.verify.harness.server.core import Server, message, unless_the_reset_is_refused
from kv_patches.verify.harness.server.late_writes import LateDeviceWrites
from kv_patches.verify.harness.server.loop import LoopServer, Pause

PATIENCE = 80
"""Ticks without a token, after which the engine counts as hung."""


@dataclass(frozen=True)
class Scenario:
    setup: Setup
    jobs: tuple[Job, ...]
    resets: tuple[int, ...] = ()
    """The ticks before which the prefix cache is reset, with the running requests."""
    seed: int = 0
    pauses: tuple[Pause, ...] = ()
    """One starts when it is due and the one before has ended."""
    waves: tuple[int, ...] = ()
    """With `Setup.dp`, the ticks at which another DP rank gets a request."""


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.setup = scenario, scenario.setup
        # In place of --disable-hybrid-kv-cache-manager, which 0.18's MultiConnector asks for.
        with mock.patch.object(factory, "supports_hma", lambda connector: True):
            needs_loop = self.setup.dp or scenario.pauses
            self.server = (
                LoopServer(self.setup, scenario.pauses, scenario.waves) if needs_loop else Server(self.setup)
            )
        self.scheduler = self.server.scheduler
        self._parents: dict[Job, tuple[Any, int]] = {}
        """For each sample of a job with `n` above 1, the `ParentRequest` and its index."""
        self.clients = self._clients_for(scenario.jobs)
        self.tick = 0
        self.most_in_flight = 0
        self._random = random.Random(scenario.seed)
        self._sent = 0
        self.peer = self._connect_peer()
        self._late_writes = LateDeviceWrites(self.peer) if self.setup.late_writes else None
        self.server.executor.around_step = self._run_step

    def _clients_for(self, jobs: Iterable[Job]) -> list[Client]:
        clients = []
        for each in jobs:
            if len(samples := each.samples()) > 1:
                parent = ParentRequest(message(each.request(0) | {"arrival_time": 0.0}))
                self._parents |= {sample: (parent, index) for index, sample in enumerate(samples)}
            clients += [
                Client(one, self.setup.mrope, one.sampling and alone.answer(self.setup, one))
                for one in samples
            ]
        return clients

    def _connect_peer(self) -> peer.Peer:
        executor = self.server.executor
        other = peer.Peer([stage.layers_by_group() for stage in executor.stages], self.setup.tp)
        connectors = [(0, self.scheduler.connector), *enumerate(rank.connector for rank in executor.ranks)]
        for rank, connector in connectors if self.setup.transfer else ():
            for child, leaf in enumerate(vars(connector).get("_connectors", [connector])):
                leaf.peer, leaf.child, leaf.rank = other, child, rank
        return other

    @property
    def preemptions(self) -> int:
        return sum(client.request.num_preemptions for client in self.clients if client.request)

    @property
    def errors(self) -> set[str]:
        """The jobs that ended with an error."""
        return {client.job.name for client in self.clients if client.failed}

    @property
    def loaded(self) -> dict[str, int]:
        """For each job whose load does not fail, how many of its tokens the first step did not compute."""
        return {
            client.job.name: min(client.started_at, load.tokens)
            for client in self.clients
            if (load := client.job.transfers.load) and not load.fails_on and client.started_at is not None
        }

    def run(self) -> "Simulation":
        self._until(lambda: all(client.done for client in self.clients) and not self.server.is_paused)
        for client in self.clients:
            if complaint := client.complaint() or self._breach_of_policy(client):
                raise Fault(complaint)
        if hung := [client.job.name for client in self.clients if not client.done]:
            raise Fault(f"requests {', '.join(hung)} never finished (preemptions: {self.preemptions})")
        if self.server.is_paused:
            raise Fault("a pause never finished")
        self._drain()
        lost = self.setup.pool - free_blocks(self.scheduler)
        if lost or self.scheduler.requests or self.server.has_work:
            raise Fault(f"with every request answered, {lost} of {self.setup.pool} blocks are still taken")
        return self

    def serve(self, jobs: Iterable[Job]) -> "Simulation":
        """Runs more jobs to their end, and forgets those before them."""
        self.clients = self._clients_for(jobs)
        self.peer.scripts.clear()
        return self.run()

    def _until(self, is_over: Callable[[], bool]) -> None:
        progress, deadline = 0, self.tick + PATIENCE
        while not is_over() and self.tick < deadline:
            self.step()
            tokens = sum(len(client.stream) + client.inputs_sent for client in self.clients)
            if progress < (progress := tokens + self.server.pauses_ended):
                deadline = self.tick + PATIENCE

    def _drain(self) -> None:
        """Stock 0.18 hears of a transfer's end only while it has a request, so an idle engine gets one."""
        deadline, clients = self.tick + PATIENCE, self.clients
        while (self.server.has_work or self.peer.open) and self.tick < deadline:
            if not self.server.has_work:
                self.clients = [Client(job(f"idle{self.tick}", 1, None if self.setup.pooling else 1))]
            self.step()
        self.clients = clients

    def step(self) -> None:
        try:
            for client in self.clients:
                self._act(client)
            if self.tick in self.scenario.resets:
                self._reset()
            self.server.operate(self.tick)
            self._check_blocks()
            self.tick += 1
            if self.server.has_work:
                self.server.step()
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [
                each for each in frames if "vllm" in each.filename.rpartition("site-packages")[2]
            ] or frames
            raise Fault(
                f"the engine died in {Path(place[-1].filename).name}, at `{place[-1].line}`"
            ) from error
        self._check_blocks()

    def _act(self, client: Client) -> None:
        job = client.job
        if client.done:
            return
        if not client.inputs_sent:
            is_taken = any(
                other.job.id == job.id and other.request and not other.done for other in self.clients
            )
            if self.tick >= job.arrives and not is_taken and job.id not in self.scheduler.requests:
                self.peer.scripts[job.id] = job.transfers
                client.request = self._send(client)
                self.peer.prompts[client.request] = job.view(self.setup.mrope).of(job.prompt)
        elif job.aborts is not None and self.tick >= job.aborts:
            self.server.abort(job.id)
            client.done = client.cut_short = True
        elif client.inputs_sent < len(job.inputs) and self._random.random() < 0.5:
            self._send(client)

    def _send(self, client: Client) -> Any:
        self._sent += 1
        client.inputs_sent += 1
        fields = client.job.request(client.inputs_sent - 1) | {"arrival_time": float(self._sent)}
        if client.job not in self._parents:
            return self.server.add(fields, client)
        parent, index = self._parents[client.job]
        sample = message(fields)
        sample.external_req_id = parent.external_req_id
        sample.request_id, sample.sampling_params = parent.get_child_info(index)
        return self.server.submit(sample, client, parent, index)

    def _reset(self) -> None:
        with unless_the_reset_is_refused():
            self.server.core.reset_prefix_cache(reset_running_requests=True)

    def _run_step(self, run: Callable[[], Any], batch: Any) -> Any:
        steps = [batch, *(step for _, step, _ in self.server.core.batch_queue or () if step is not batch)]
        self.most_in_flight = max(self.most_in_flight, sum(bool(step.num_scheduled_tokens) for step in steps))
        self.peer.tick += 1
        for new in batch.scheduled_new_reqs:
            for client in self.clients:
                if client.started_at is None and client.request is self.scheduler.requests.get(
                    new.req_id, new
                ):
                    client.started_at = new.num_computed_tokens
        outputs = self._late_writes.run_step(run, is_followed=len(steps) > 1) if self._late_writes else run()
        for load in self.peer.open:
            for group, layer in (each for stage in self.peer.layers for each in stage):
                if (
                    load.positions
                    and not load.is_sync
                    and layer.written & layer.blocks(load.tables[group], load.positions)
                ):
                    name = load.request.request_id
                    raise Fault(
                        f"a step in flight wrote to blocks that the load of request {name} had been given"
                    )
        return outputs

    def _check_blocks(self) -> None:
        pool = self.scheduler.kv_cache_manager.block_pool.blocks
        for each in self.peer.open:
            if not each.is_sync and not all(pool[block].ref_cnt for block in each.blocks):
                kind = type(each.script).__name__.lower()
                raise Fault(f"the blocks of request {each.request.request_id} were freed under its {kind}")

    def _breach_of_policy(self, client: Client) -> str | None:
        failed = (
            self.peer.failed if self.setup.transfer and not self.scheduler.recompute_kv_load_failures else []
        )
        # A request that shares a prefix with a failed load may read its blocks.
        if client.failed and not any(
            request.prompt_token_ids[0] == client.job.prompt[0] for request in failed
        ):
            return f"request {client.job.name} ended with an error that the failure policy does not ask for"
        if client.request in failed and client.done and not (client.failed or client.cut_short):
            return f"request {client.job.name} was answered after its load failed, against the policy `fail`"
        return None


def prepare(setup: Setup, *jobs: Job, **options: Any) -> Simulation:
    """If a job has transfers and `setup` has no connector, it gets one that recomputes after a failure."""
    if not setup.transfer and any(each.transfers != peer.NO_TRANSFERS for each in jobs):
        setup = replace(setup, transfer=peer.transfer())
    return Simulation(Scenario(setup, jobs, **options))


def simulate(setup: Setup, *jobs: Job, **options: Any) -> Simulation:
    return prepare(setup, *jobs, **options).run()


def simulate_after(cause: str, setup: Setup, *jobs: Job, **options: Any) -> Simulation:
    """`cause` is in words that can follow "after"."""
    try:
        return simulate(setup, *jobs, **options)
    except Fault as fault:
        raise Fault(f"after {cause}, {fault}") from fault


def simulate_on(schedulers: dict[str, Variant], cases: dict[str, Scenario]) -> None:
    """`cases` are by their cause."""
    for scheduler, variant in schedulers.items():
        for cause, case in cases.items():
            setup = variant(case.setup)
            if setup.pp > 1 and setup.draft_tokens:
                continue  # This scheduler needs PP, where stock cannot run drafts even for one request.
            try:
                simulate_after(cause, setup, *case.jobs, resets=case.resets)
            except Fault as fault:
                raise Fault(f"on the {scheduler} scheduler, {fault}") from fault
