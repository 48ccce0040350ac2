"""A real scheduler whose steps end by hand, with a report that is made up or comes from a real connector.

Everything else belongs on `simulation`, which has the engine's own core and runners.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.peer import Transfers

_SAMPLED = 9


class Driver:
    def __init__(self, setup: engine.Setup, output_class: type | None = None) -> None:
        """`output_class` is a plugin's subclass of `ModelRunnerOutput`."""
        self.setup, self._output_class = setup, output_class
        self.scheduler = engine.make_scheduler(setup)

    def add_request(
        self,
        request_id: str,
        prompt: Iterable[int],
        max_tokens: int = 1,
        transfers: Transfers | None = None,
        **arguments: Any,
    ) -> Any:
        """The scripted connector asks for `transfers`, which no rank runs. The rest is `make_request`'s."""
        if transfers:
            self.scheduler.connector.peer.scripts[request_id] = transfers
        request = engine.make_request(self.setup, request_id, list(prompt), max_tokens, **arguments)
        self.scheduler.add_request(request)
        return request

    def abort(self, request_id: str) -> None:
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def runner_output(self, step: Any, **fields: Any) -> Any:
        """Each request of the step samples one token, unless `fields` say otherwise."""
        names = list(step.num_scheduled_tokens)
        output = engine.model_output(names, sampled_token_ids=[[_SAMPLED] for _ in names])
        if self._output_class:
            output = self._output_class(**vars(output))
        return dataclasses.replace(output, **fields)

    def end_step(self, step: Any, report: Any = None, **fields: Any) -> list[Any]:
        """`fields` are the runner output's. Returns what the clients get."""
        output = self.runner_output(step, kv_connector_output=report, **fields)
        by_client = self.scheduler.update_from_output(step, output)
        return [each for outputs in by_client.values() for each in outputs.outputs]

    def run_steps(self, count: int = 1, **report: Any) -> None:
        """Each ends with a `KVConnectorOutput` of these fields."""
        for _ in range(count):
            self.end_step(self.scheduler.schedule(), KVConnectorOutput(**report))

    @property
    def is_idle(self) -> bool:
        return not self.scheduler.requests and engine.free_blocks(self.scheduler) == self.setup.pool
