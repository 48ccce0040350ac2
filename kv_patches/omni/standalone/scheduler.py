"""The scheduler of a standalone stage.

- Only a request with a handle waits for a payload, and the worker is told who has it.
- A request that the scheduler fails ends with an output, so that its client is answered.
- A request that leaves a payload ends with the sender's address, unless a KV connector gave parameters.
"""

from collections.abc import Iterable
from typing import Any

from kv_patches.engine.added_fields import HANDLE, INPUT_LIMIT, SENDS
from kv_patches.engine.protocols import SchedulerOutput
from kv_patches.omni.connectors.protocols import OmniRequest, OmniScheduler
from kv_patches.omni.standalone import releases
from kv_patches.runtime import Inner, Intervention, state_of

MISSING_PAYLOADS = Intervention("omni_missing_payloads", "Requests failed because their payload never came")

# The `stop_reason` of a request that the scheduler fails, which the API server reads.
NO_PAYLOAD = "the payload did not arrive"
PAYLOAD_TOO_LONG = "the payload is too long"
HANDLE_ALTERED = "the handle was altered"
"""It is also the key in a request's metadata by which the worker reports a signature that fails."""

_ByClient = dict[int, Any]


def set_coordinator(scheduler: OmniScheduler) -> list[object]:
    """vllm-omni gives one to the stages whose models ask. Here a stage has one if it takes handles."""
    if not (edges := releases.edges_of(config := scheduler.vllm_config.model_config)):
        return []
    from vllm_omni.core.sched.omni_scheduling_coordinator import OmniSchedulingCoordinator

    wanted = scheduler.input_coordinator or OmniSchedulingCoordinator(stage_id=config.stage_id)
    scheduler.input_coordinator = wanted if edges["incoming"] else None
    return [wanted] if edges["incoming"] else []


def sends(scheduler: OmniScheduler) -> object:
    return releases.edges_of(scheduler.vllm_config.model_config).get("outgoing")


def inputs_of(owner: Any, scheduler: OmniScheduler | None = None) -> "Inputs | None":
    """`owner` is the scheduler, or its coordinator."""
    edges = releases.edges_of((found := scheduler or owner).vllm_config.model_config)
    return state_of(found, Inputs) if edges.get("incoming") else None


class Inputs:
    def __init__(self, scheduler: OmniScheduler) -> None:
        self._scheduler, self._inputs = scheduler, scheduler.input_coordinator
        self._failed: list[tuple[OmniRequest, str]] = []

    def add(self, inner: Inner[None], request: OmniRequest) -> None:
        if HANDLE not in releases.extra_args(request):
            self._inputs._full_payload_input_received.add(request.request_id)
        inner(request)

    def consume(self, inner: Inner[None]) -> None:
        from vllm.v1.request import RequestStatus

        requests, arrived, metadata = self._scheduler.requests, set(), {}
        if report := self._scheduler._latest_omni_connector_output:
            # The coordinator would remember for ever one that was aborted as its payload came.
            arrived = report.stage_recv_req_ids = report.stage_recv_req_ids & requests.keys()
            metadata = report.request_metadata
        inner()
        for registration in self._inputs.pending_input_registrations:
            registration.sender = releases.extra_args(requests[registration.request_id])[HANDLE]
        # Either of these would end the engine if it reached the runner.
        for request in [requests[name] for name in arrived]:
            if HANDLE_ALTERED in metadata.get(request.request_id, ()):
                self._failed.append((request, HANDLE_ALTERED))
            elif request.num_prompt_tokens > releases.extra_args(request)[INPUT_LIMIT]:
                self._failed.append((request, PAYLOAD_TOO_LONG))
            else:
                continue
            self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)

    def time_out(self, inner: Inner[Iterable[str]]) -> Iterable[str]:
        late = inner()
        for request in filter(None, map(self._scheduler.requests.get, late)):
            MISSING_PAYLOADS.record("nothing came for %r", releases.extra_args(request)[HANDLE])
            self._failed.append((request, NO_PAYLOAD))
        return late

    def report_failures(self, inner: Inner[_ByClient]) -> _ByClient:
        by_client = inner()
        while self._failed:
            from vllm.v1.engine import EngineCoreOutputs, FinishReason
            from vllm_omni.engine import OmniEngineCoreOutput

            request, reason = self._failed.pop()
            batch: Any = by_client.setdefault(request.client_index, EngineCoreOutputs())
            # The autoregressive scheduler reports it as aborted, with no reason.
            others = [output for output in batch.outputs if output.request_id != request.request_id]
            ending = {"finish_reason": FinishReason.ERROR, "stop_reason": reason}
            batch.outputs = [*others, OmniEngineCoreOutput(request.request_id, [], **ending)]
        return by_client


def give_address(
    inner: Inner[_ByClient],
    scheduler: OmniScheduler,
    scheduler_output: SchedulerOutput,
    model_runner_output: Any,
) -> _ByClient:
    # Finished requests are forgotten during the call.
    scheduled = {name: scheduler.requests.get(name) for name in scheduler_output.num_scheduled_tokens}
    by_client = inner(scheduler_output, model_runner_output)
    for batch in by_client.values():
        for output in batch.outputs:
            request = scheduled.get(output.request_id)
            if request is None or output.kv_transfer_params or not releases.extra_args(request).get(SENDS):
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
