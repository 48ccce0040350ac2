"""The scheduler of a standalone stage.

- Only a request with a handle waits for a payload, and the worker is told who has it.
- A request that the scheduler fails ends with an output, so that its client is answered.
- A request that leaves a payload ends with the sender's address, unless a KV connector gave parameters.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.standalone import wire
from kv_patches.omni.standalone.counters import MISSING_PAYLOADS
from kv_patches.runtime import own_class, with_arguments


def applier(name: str) -> Callable[[ModuleType], None]:
    def apply(module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(own_class(module, name), "__init__", _init)

    return apply


def _init(wrapped: Callable[..., Any], scheduler: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if edges := wire.edges_of(scheduler.vllm_config.model_config):
        if edges["incoming"]:
            _Receiving(scheduler)
        else:
            scheduler.input_coordinator = None
        if edges["outgoing"]:
            wrapt.wrap_function_wrapper(
                scheduler, "update_from_output", functools.partial(_give_address, scheduler)
            )


class _Receiving:
    def __init__(self, scheduler: Any) -> None:
        from vllm_omni.core.sched.omni_scheduling_coordinator import OmniSchedulingCoordinator

        self._scheduler = scheduler
        self._failed: list[tuple[Any, str]] = []
        # vllm-omni gives one only to the models on its list, but a handle always has a payload.
        if scheduler.input_coordinator is None:
            scheduler.input_coordinator = OmniSchedulingCoordinator(
                scheduler.vllm_config.model_config.stage_id
            )
        self._inputs = scheduler.input_coordinator
        wrapt.wrap_function_wrapper(scheduler, "add_request", self._add)
        wrapt.wrap_function_wrapper(scheduler, "_consume_pending_connector_output", self._consume)
        wrapt.wrap_function_wrapper(scheduler, "update_from_output", self._report_failures)
        wrapt.wrap_function_wrapper(self._inputs, "collect_timed_out_request_ids", self._time_out)

    @with_arguments
    def _add(self, wrapped: Callable[..., Any], _: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if wire.HANDLE not in wire.extra_args(request):
            self._inputs._full_payload_input_received.add(request.request_id)
        return wrapped(request, *args, **kwargs)

    def _consume(self, wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
        from vllm.v1.request import RequestStatus

        requests, arrived = self._scheduler.requests, set()
        if report := self._scheduler._latest_omni_connector_output:
            # The coordinator would remember for ever one that was aborted as its payload came.
            arrived = report.stage_recv_req_ids = {
                name for name in report.stage_recv_req_ids if name in requests
            }
        wrapped(*args, **kwargs)
        for registration in self._inputs.pending_input_registrations:
            registration.sender = wire.extra_args(requests[registration.request_id])[wire.HANDLE]
        for request in [requests[name] for name in arrived]:
            # The payload has become the prompt, and one that overflows the runner ends the engine.
            if request.num_prompt_tokens > wire.extra_args(request)[wire.INPUT_LIMIT]:
                self._failed.append((request, wire.PAYLOAD_TOO_LONG))
                self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)

    def _time_out(self, wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        late = wrapped(*args, **kwargs)
        for request in filter(None, map(self._scheduler.requests.get, late)):
            MISSING_PAYLOADS.record("nothing came for %r", wire.extra_args(request)[wire.HANDLE])
            self._failed.append((request, wire.NO_PAYLOAD))
        return late

    def _report_failures(self, wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        by_client = wrapped(*args, **kwargs)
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


@with_arguments
def _give_address(
    scheduler: Any,
    wrapped: Callable[..., Any],
    _: Any,
    scheduler_output: Any,
    model_runner_output: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Finished requests are forgotten during the call.
    scheduled = {name: scheduler.requests.get(name) for name in scheduler_output.num_scheduled_tokens}
    by_client = wrapped(scheduler_output, model_runner_output, *args, **kwargs)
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
