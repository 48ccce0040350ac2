"""A `Simulation` whose transfers go through each rank's connector and the real aggregator.

A step runs only when its output is due, as late as a real one can. `run` also raises `Fault` if a
block is freed under a transfer, a step writes under a load, or a failed load ends against the policy.
"""

import pickle
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import KVConnectorOutput

from kv_patches.verify import Fault
from kv_patches.verify.harness import jobs
from kv_patches.verify.harness.engine import Setup, make_cache_config
from kv_patches.verify.harness.paged_worker import PagedWorker, model_output
from kv_patches.verify.harness.simulation import Scenario, Simulation
from kv_patches.verify.harness.wire import NAMES_FAILED_REQUESTS, Plan, Wire, WireConnector

SEVERAL_CHILDREN_TAKE_GROUPS = issubclass(MultiConnector, SupportsHMA)
"""On 0.18, `MultiConnector` serves only models with one cache group."""


def wired(children: int = 1, policy: str = "recompute", role: str = "kv_both") -> dict[str, Any]:
    """`Setup.transfer`: one scripted connector, or several under `MultiConnector`."""
    leaf = {
        "kv_connector": "WireConnector",
        "kv_connector_module_path": WireConnector.__module__,
        "kv_role": role,
    }
    several = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [leaf] * children},
    }
    return {**(several if children > 1 else leaf), "kv_role": role, "kv_load_failure_policy": policy}


@dataclass(frozen=True)
class Job(jobs.Job):
    plan: Plan = field(default_factory=Plan)

    def request(self, setup: Setup, chunk: tuple[int, ...], order: int) -> Any:
        request = super().request(setup, chunk, order)
        vars(request).update(plan=self.plan, was_admitted=False, has_pulled=False)
        return request


def job(
    name: str, prompt_length: int, max_tokens: int | None, plan: Plan | None = None, **options: Any
) -> Job:
    return Job(**{**asdict(jobs.job(name, prompt_length, max_tokens)), **options}, plan=plan or Plan())


class _LateWorker(PagedWorker):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.written: set[int] = set()

    def execute(self, batch: Any) -> Any:
        return SimpleNamespace(message=pickle.dumps(batch))

    def run(self, batch: Any) -> Any:
        self.written.clear()
        return super().execute(batch)

    def _write(self, sequence: Any, position: int, state: int) -> None:
        self.written.update(self.slot(table, position)[0] for table in sequence.tables)
        super()._write(sequence, position, state)


class TransferSimulation(Simulation):
    worker: _LateWorker

    def __init__(self, scenario: Scenario) -> None:
        # In place of --disable-hybrid-kv-cache-manager, which 0.18's MultiConnector asks for.
        with mock.patch.object(factory, "supports_hma", lambda connector: True):
            super().__init__(scenario)
            setup, config = self.setup, self.scheduler.vllm_config
            self.ranks = [
                factory.KVConnectorFactory.create_connector(
                    config, KVConnectorRole.WORKER, make_cache_config(setup)
                )
                for _ in range(setup.tp * setup.pp)
            ]
        self.clients = [jobs.Client(each) for each in scenario.jobs]
        self.errors: set[str] = set()
        """The jobs that ended with an error."""
        self.worker = _LateWorker(setup)
        self.wire = Wire(self.worker, setup.tp * setup.pp, setup.block_size)
        self.aggregator = KVOutputAggregator(len(self.ranks))
        for rank, connector in [(0, self.scheduler.connector), *enumerate(self.ranks)]:
            for child, leaf in enumerate(vars(connector).get("_connectors", [connector])):
                leaf.wire, leaf.child, leaf.rank = self.wire, child, rank

    def run(self) -> "TransferSimulation":
        super().run()
        failed = [request.prompt_token_ids for request in self.wire.failed]
        fails = not self.scheduler.recompute_kv_load_failures
        for client in self.clients:
            name, prompt = client.job.name, list(client.job.prompt)
            shares_a_failure = any(prompt[0] == other[0] for other in failed)
            if name in self.errors and not (fails and shares_a_failure):
                raise Fault(f"request {name} ended with an error that the failure policy does not ask for")
            own_failure = any(request.request_id == client.job.id for request in self.wire.failed)
            if fails and own_failure and not client.cut_short:
                raise Fault(f"request {name} was answered after its load failed, against the policy `fail`")
        return self

    def _busy(self) -> bool:
        # The reports of stray transfers come in with the next request's steps.
        self._transfers = [each for each in self.wire.transfers if not each.blocks]  # type: ignore[misc]
        return super()._busy()

    def _transfer(self) -> None:
        """The ranks report when their step runs."""

    def _act(self, client: jobs.Client) -> None:
        super()._act(client)
        self._check_blocks()

    def _land(self, batch: Any, output: Any) -> None:
        self.wire.tick += 1
        received = pickle.loads(output.message)
        reports = [_report(connector, received) for connector in self.ranks]
        outputs = [self.worker.run(received), *(model_output([]) for _ in reports[1:])]
        for each, report in zip(outputs, reports, strict=True):
            each.kv_connector_output = report
        for transfer in self.wire.transfers:
            filled = {
                self.worker.slot(table, at)[0] for table in transfer.tables for at in transfer.positions
            }
            if transfer.load and not transfer.load.sync and filled & self.worker.written:
                name = transfer.request.request_id
                raise Fault(
                    f"a step in flight wrote to blocks that the load of request {name} had been given"
                )
        super()._land(batch, self.aggregator.aggregate(outputs))
        for request in self.requests:
            client = self._by_id[request.request_id]
            if request.get_finished_reason() == FinishReason.ERROR and client.done:
                client.cut_short = True
                self.errors.add(client.job.name)
        self._check_blocks()

    def _check_blocks(self) -> None:
        pool = self.scheduler.kv_cache_manager.block_pool.blocks
        for transfer in self.wire.transfers:
            outlives_its_step = not (transfer.load and transfer.load.sync)
            if outlives_its_step and not all(pool[block].ref_cnt for block in transfer.blocks):
                kind = "save" if transfer.is_save else "load"
                raise Fault(
                    f"the blocks of request {transfer.request.request_id} were freed under its {kind}"
                )


def _report(connector: Any, batch: Any) -> Any:
    """What a model runner asks of its connector in one step."""
    connector.bind_connector_metadata(batch.kv_connector_metadata)
    connector.start_load_kv(None)
    if NAMES_FAILED_REQUESTS:
        report = KVConnectorOutput(**asdict(connector.get_transfer_results(batch.finished_req_ids)))
    else:
        report = KVConnectorOutput(*connector.get_finished(batch.finished_req_ids))
    report.invalid_block_ids = connector.get_block_ids_with_load_errors()
    connector.clear_connector_metadata()
    return pickle.loads(pickle.dumps(report))


def prepare(setup: Setup, *clients: Job, **options: Any) -> TransferSimulation:
    """With no connector in `setup`, it gets one that recomputes after a failure."""
    return TransferSimulation(
        Scenario(replace(setup, transfer=setup.transfer or wired()), clients, **options)
    )


def simulate(setup: Setup, *clients: Job, **options: Any) -> TransferSimulation:
    return prepare(setup, *clients, **options).run()


def simulate_after(cause: str, setup: Setup, *clients: Job) -> TransferSimulation:
    """`cause` is in words that can follow "after"."""
    try:
        return simulate(setup, *clients)
    except Fault as fault:
        raise Fault(f"after {cause}, {fault}") from fault
