"""The scheduler of a standalone stage.

- Only a request with a handle waits for a payload, and the worker is told who has it.
- A request that the scheduler fails ends with an output, so that its client is answered.
- A request that leaves a payload ends with the sender's address, unless a KV connector gave parameters.
"""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType

from kv_patches.omni.standalone import wire
from kv_patches.omni.standalone.counters import MISSING_PAYLOADS
from kv_patches.omni.standalone.engine_types import (
    StageCoreOutputs,
    StageRequest,
    StageRunnerOutput,
    StageScheduler,
    StageSchedulerOutput,
)
from kv_patches.runtime import own_class, wrap

_ByClient = dict[int, StageCoreOutputs]


def apply(name: str, module: ModuleType) -> None:
    wrap(own_class(module, name), "__init__", _init)


def _init(inner: Callable[[], None], scheduler: StageScheduler) -> None:
    inner()
    if edges := wire.edges_of(scheduler.vllm_config.model_config):
        if edges["incoming"]:
            _Receiving(scheduler)
        else:
            scheduler.input_coordinator = None
        if edges["outgoing"]:
            wrap(scheduler, "update_from_output", functools.partial(_give_address, scheduler))


class _Receiving:
    def __init__(self, scheduler: StageScheduler) -> None:
        from vllm_omni.core.sched.omni_scheduling_coordinator import OmniSchedulingCoordinator

        self._scheduler = scheduler
        self._failed: list[tuple[StageRequest, str]] = []
        # vllm-omni gives one only to the stages that ask for it, but a handle always has a payload.
        stage_id = scheduler.vllm_config.model_config.stage_id
        self._inputs = scheduler.input_coordinator or OmniSchedulingCoordinator(stage_id=stage_id)
        scheduler.input_coordinator = self._inputs
        wrap(scheduler, "add_request", self._add)
        wrap(scheduler, "_consume_pending_connector_output", self._consume)
        wrap(scheduler, "update_from_output", self._report_failures)
        wrap(self._inputs, "collect_timed_out_request_ids", self._time_out)

    def _add(self, inner: Callable[[StageRequest], None], request: StageRequest) -> None:
        if wire.HANDLE not in wire.extra_args(request):
            self._inputs._full_payload_input_received.add(request.request_id)
        inner(request)

    def _consume(self, inner: Callable[[], None]) -> None:
        from vllm.v1.request import RequestStatus

        requests, arrived, metadata = self._scheduler.requests, set(), {}
        if report := self._scheduler._latest_omni_connector_output:
            # The coordinator would remember for ever one that was aborted as its payload came.
            arrived = report.stage_recv_req_ids = report.stage_recv_req_ids & requests.keys()
            metadata = report.request_metadata
        inner()
        for registration in self._inputs.pending_input_registrations:
            registration.sender = wire.extra_args(requests[registration.request_id])[wire.HANDLE]
        # Either of these would end the engine if it reached the runner.
        for request in [requests[name] for name in arrived]:
            if wire.HANDLE_ALTERED in metadata.get(request.request_id, ()):
                self._failed.append((request, wire.HANDLE_ALTERED))
            elif request.num_prompt_tokens > wire.extra_args(request)[wire.INPUT_LIMIT]:
                self._failed.append((request, wire.PAYLOAD_TOO_LONG))
            else:
                continue
            self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)

    def _time_out(self, inner: Callable[[], Iterable[str]]) -> Iterable[str]:
        late = inner()
        for request in filter(None, map(self._scheduler.requests.get, late)):
            MISSING_PAYLOADS.record("nothing came for %r", wire.extra_args(request)[wire.HANDLE])
            self._failed.append((request, wire.NO_PAYLOAD))
        return late

    def _report_failures(self, inner: Callable[[], _ByClient]) -> _ByClient:
        by_client = inner()
        while self._failed:
            from vllm.v1.engine import EngineCoreOutputs, FinishReason
            from vllm_omni.engine import OmniEngineCoreOutput

            request, reason = self._failed.pop()
            batch = by_client.setdefault(request.client_index, EngineCoreOutputs())
            # The autoregressive scheduler reports it as aborted, with no reason.
            batch.outputs = [
                *(output for output in batch.outputs if output.request_id != request.request_id),
                OmniEngineCoreOutput(
                    request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=reason
                ),
            ]
        return by_client


def _give_address(
    scheduler: StageScheduler,
    inner: Callable[[StageSchedulerOutput, StageRunnerOutput], _ByClient],
    scheduler_output: StageSchedulerOutput,
    model_runner_output: StageRunnerOutput,
) -> _ByClient:
    # Finished requests are forgotten during the call.
    scheduled = {name: scheduler.requests.get(name) for name in scheduler_output.num_scheduled_tokens}
    by_client = inner(scheduler_output, model_runner_output)
    for batch in by_client.values():
        for output in batch.outputs:
            request = scheduled.get(output.request_id)
            if request is None or output.kv_transfer_params or not wire.extra_args(request).get(wire.SENDS):
                continue
            # Stop strings are matched in the API server, so there any output may turn out to be the last.
            if output.finished or request.sampling_params.stop:
                host, port = model_runner_output.omni_connector_output.sender
                output.kv_transfer_params = {
                    "source_host": host,
                    "source_port": port,
                    "remote_request_id": request.request_id,
                }
    return by_client
