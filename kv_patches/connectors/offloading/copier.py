"""Shows the rules each copy that a worker starts or ends.

A spec from any package makes the worker's copier when the caches are registered, so it has no class to wrap.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kv_patches.connectors.offloading.protocols import OffloadConnector, OffloadWorker
from kv_patches.runtime import Forwarder, Inner, state_of


@dataclass
class CopyResult:
    """The engine's `TransferResult`, as the rules read it or make one up."""

    job_id: int
    success: bool = True
    transfer_size: None = None
    transfer_time: None = None
    fatal: bool = False


class Copier(Forwarder):
    _target: Any

    def __init__(self, worker: OffloadWorker) -> None:
        super().__init__(None)
        self.on_submit: Callable[..., bool] = lambda submit, *job: submit(*job)
        self.on_result: list[Callable[[CopyResult], CopyResult]] = []
        """Each gets every copy's result, and returns the one that the worker is to see."""
        self._refused: list[CopyResult] = []

    def _submit(self, submit: Callable[..., bool], job_id: Any, *specs: object) -> bool:
        """A copy that is refused becomes one that has failed, since up to 0.35 the worker asserts."""
        if not self.on_submit(submit, job_id, *specs):
            self._refused.append(CopyResult(job_id, success=False))
        return True

    def transfer_async(self, *job: object) -> bool:
        return self._submit(self._target.transfer_async, *job)

    def submit_load(self, *job: object, **options: object) -> bool:
        return self._submit(lambda *job: self._target.submit_load(*job, **options), *job)

    def submit_store(self, *job: object, **options: object) -> bool:
        return self._submit(lambda *job: self._target.submit_store(*job, **options), *job)

    def get_finished(self) -> list[CopyResult]:
        results, self._refused = [*self._refused, *self._target.get_finished()], []
        for rule in self.on_result:
            results = list(map(rule, results))
        return results


def attach(bind: Inner[None], connector: OffloadConnector) -> None:
    worker = connector.connector_worker
    if worker.worker is not (copier := state_of(worker, Copier)):
        copier._target, worker.worker = worker.worker, copier
    bind()
