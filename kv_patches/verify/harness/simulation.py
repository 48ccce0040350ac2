"""Drives a real scheduler as the engine core does, against a `PagedWorker` and scripted clients.

`run` raises `Fault` unless each stream equals the same request run alone, handed-off blocks hold
the prompt, everything finishes and nothing leaks.
"""

import random
import traceback
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup, free_blocks, make_scheduler
from kv_patches.verify.harness.jobs import REASONER, Client, Grammar, Job
from kv_patches.verify.harness.paged_worker import PagedWorker
from kv_patches.verify.harness.peer import Tables
from kv_patches.verify.harness.schedulers import Variant

PATIENCE = 200
"""Ticks without a token, after which the engine counts as hung."""

StructuredOutputGrammar.register(Grammar)


@dataclass(frozen=True)
class Scenario:
    setup: Setup
    jobs: tuple[Job, ...]
    resets: tuple[int, ...] = ()
    """The ticks before which the prefix cache is reset, with the running requests."""
    transfer_ticks: tuple[int, int] = (1, 1)
    """The least and the most that a load or a hand-off takes."""
    resends_prompt_logprobs: bool = False
    seed: int = 0

    def on(self, variant: Variant) -> "Scenario":
        setup = variant(self.setup)
        if setup.pp > 1 and not setup.async_scheduling:
            setup = replace(setup, draft_tokens=0)  # vLLM cannot run this even for one request alone.
        return replace(self, setup=setup)


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.setup = scenario, scenario.setup
        self.scheduler = make_scheduler(self.setup)
        self.worker = PagedWorker(self.setup, scenario.resends_prompt_logprobs)
        self.clients: list[Client] = []
        self.requests: list[Any] = []
        self.tick = 0
        self.most_in_flight = 0
        self._by_id: dict[str, Client] = {}
        self._in_flight: deque[tuple[Any, Any]] = deque()
        self._transfers: list[tuple[int, Any, Tables, range | None]] = []
        self._random = random.Random(scenario.seed)
        self._last_news = 0
        if any(job.reasons for job in scenario.jobs):
            # 0.18 keeps one reasoner, and later releases one for each request.
            manager = self.scheduler.structured_output_manager
            manager.reasoner, manager.reasoner_cls = REASONER, type(REASONER)

    @property
    def preemptions(self) -> int:
        return sum(request.num_preemptions for request in self.requests)

    def run(self) -> "Simulation":
        return self.serve(self.scenario.jobs)

    def serve(self, jobs: Iterable[Job]) -> "Simulation":
        """Runs these jobs to their end, and forgets any before them."""
        self.clients, self.requests, self._by_id = list(map(Client, jobs)), [], {}
        self._last_news = self.tick
        while self._busy() and self.tick - self._last_news < PATIENCE:
            try:
                self.step()
            except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                raise Fault(f"the engine died in {Path(place.filename).name}, at `{place.line}`") from error
        for client in self.clients:
            if complaint := client.complaint(self.worker.model):
                raise Fault(complaint)
        if hung := [client.job.name for client in self.clients if not client.done]:
            raise Fault(f"requests {', '.join(hung)} never finished (preemptions: {self.preemptions})")
        lost = self.setup.pool - free_blocks(self.scheduler)
        if lost or self.scheduler.requests or self.scheduler.has_unfinished_requests():
            raise Fault(f"with every request answered, {lost} of {self.setup.pool} blocks are still taken")
        return self

    def _busy(self) -> bool:
        waiting = not all(client.done for client in self.clients)
        return bool(waiting or self._in_flight or self._transfers or self.scheduler.has_requests())

    def step(self) -> None:
        for client in self.clients:
            self._act(client)
        if self.tick in self.scenario.resets:
            self._reset()
        self.tick += 1
        if self.scheduler.has_requests() or self._transfers:
            batch = self.scheduler.schedule()
            output = self.worker.execute(batch)
            output.kv_connector_output = self._transfer()
            self._in_flight.append((batch, output))
            busy = sum(bool(batch.num_scheduled_tokens) for batch, _ in self._in_flight)
            self.most_in_flight = max(self.most_in_flight, busy)
            if len(self._in_flight) < self.setup.depth:
                return
        if self._in_flight:
            self._land(*self._in_flight.popleft())

    def _act(self, client: Client) -> None:
        job = client.job
        if client.done:
            return
        if client.turns_sent and job.aborts is not None and self.tick >= job.aborts:
            self.scheduler.finish_requests(job.id, RequestStatus.FINISHED_ABORTED)
            client.cut_short = True
        elif not client.turns_sent:
            owner = self._by_id.get(job.id)
            id_is_free = job.id not in self.scheduler.requests and (owner is None or owner.done)
            if self.tick >= job.arrives and id_is_free:
                self._send(client)
        elif client.turns_sent <= len(job.later_chunks) and self._random.random() < 0.5:
            self._send(client)

    def _send(self, client: Client) -> None:
        job = client.job
        chunk = (job.prompt, *job.later_chunks)[client.turns_sent]
        request = job.request(self.setup, chunk, order=len(self.requests))
        if job.grammar:
            structure = request.structured_output_request
            structure.grammar, structure.reasoner, structure.reasoning_ended = (
                client.grammar,
                REASONER,
                not job.reasons,
            )
        self.requests.append(request)
        self._by_id[job.id] = client
        client.turns_sent += 1
        self._last_news = self.tick
        self.scheduler.add_request(request)

    def _reset(self) -> None:
        try:
            self.scheduler.reset_prefix_cache(reset_running_requests=True)
        except RuntimeError as error:
            # The engine refuses while a transfer holds blocks. Its caller gets the error, and it runs on.
            if "Failed to reset KV cache" not in str(error):
                raise

    def _land(self, batch: Any, output: Any) -> None:
        sampled = [
            name for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True) if tokens
        ]
        for results in self.scheduler.update_from_output(batch, output).values():
            for result in results.outputs:
                client = self._by_id[result.request_id]
                if not client.cut_short and (result.new_token_ids or not client.done):
                    client.receive(result)
                    self._last_news = self.tick
                    if client.done and client.job.later_chunks:
                        self.scheduler.finish_requests(client.job.id, RequestStatus.FINISHED_ABORTED)
        if self.setup.draft_tokens and not self.setup.async_scheduling:
            drafts = [[0] * self.setup.draft_tokens for _ in sampled]
            self.scheduler.update_draft_token_ids(DraftTokenIds(sampled, drafts))

    def _transfer(self) -> Any:
        """Starts the transfers that the connector was asked for, and ends those that are due."""
        connector = self.scheduler.connector
        if connector is None:
            return None
        asked: list[tuple[Any, Tables, range | None]] = [*connector.loads]
        asked += [(request, tables, None) for request, tables in connector.hand_offs]
        for request, tables, positions in asked:
            due = self.tick + self._random.randint(*self.scenario.transfer_ticks)
            self._transfers.append((due, request, tuple(map(list, tables)), positions))
        connector.loads.clear()
        connector.hand_offs.clear()

        report = KVConnectorOutput(finished_sending=set(), finished_recving=set())
        for _, request, tables, positions in [each for each in self._transfers if each[0] <= self.tick]:
            if positions is None:
                self._check_hand_off(request, tables)
                report.finished_sending.add(request.request_id)
            else:
                self._load(request, tables, positions)
                report.finished_recving.add(request.request_id)
        self._transfers = [each for each in self._transfers if each[0] > self.tick]
        return report

    def _load(self, request: Any, tables: Tables, positions: range) -> None:
        kv = self.worker.model.kv(request.prompt_token_ids)
        for table in tables:
            self.worker.store.update(
                {self.worker.slot(table, position): kv[position] for position in positions}
            )

    def _check_hand_off(self, request: Any, tables: Tables) -> None:
        model, store = self.worker.model, self.worker.store
        kv = model.kv(request.prompt_token_ids)
        for group, table in enumerate(tables):
            if len(table) * self.setup.block_size < len(kv):
                raise Fault(
                    f"request {request.request_id} handed off {len(table)} blocks for {len(kv)} tokens"
                )
            # A window has moved on by the time that a request of several tokens ends.
            end = max(request.num_tokens, request.num_computed_tokens)
            needed = [at for at in model.context(group, end) if at < len(kv)]
            if any(store.get(self.worker.slot(table, at)) != kv[at] for at in needed):
                raise Fault(f"request {request.request_id} handed off blocks that do not hold its prompt")


def simulate(setup: Setup, *jobs: Job, **options: Any) -> Simulation:
    return Simulation(Scenario(setup, jobs, **options)).run()


def simulate_on(schedulers: dict[str, Variant], cases: dict[str, Scenario]) -> None:
    """`cases` are by their cause, in words that can follow "after"."""
    for scheduler, variant in schedulers.items():
        for cause, scenario in cases.items():
            try:
                Simulation(scenario.on(variant)).run()
            except Fault as fault:
                raise Fault(f"on the {scheduler} scheduler, after {cause}, {fault}") from fault
