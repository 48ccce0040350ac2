"""Gives a request back what the V1 runner used up when it sampled a token that was then dropped.

1. A request with a `seed` has a generator, which each sample moves on. When a position is sampled again, the
   generator goes back to the state that it had there. So the request gets the tokens that it gets alone.
2. An early PP stage counts the sampled tokens of each request. It starts again from none when the request
   resumes with none. `runner_state.resume_as_new` does the same from the scheduler, where it can.

The runner sees both in the steps themselves, so they hold whether a patch or the engine dropped the output.
The V2 runner derives its noise from the seed and the position, and needs neither.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from kv_patches.engine.protocols import NewRequestData, Result, SchedulerOutput
from kv_patches.runtime import Inner, activity, members, state_of

_BATCH_MODULE = "vllm.v1.worker.gpu_input_batch"
_COUNTS = ("num_tokens", "num_prompt_tokens", "num_computed_tokens")
SEAMS = (
    *("input_batch", "requests", "vllm_config"),
    *members(f"{_BATCH_MODULE}:InputBatch", "generators", "req_ids"),
    *members(f"{_BATCH_MODULE}:CachedRequestState", "generator", "output_token_ids", *_COUNTS),
)


class _SeededDraws(Protocol):
    def get_state(self) -> object: ...
    def set_state(self, state: object) -> None: ...


class _SampledRequest(Protocol):
    generator: _SeededDraws | None
    num_tokens: int
    num_prompt_tokens: int
    num_computed_tokens: int
    output_token_ids: list[int]


class _SeededBatch(Protocol):
    req_ids: Sequence[str]
    generators: Mapping[int, _SeededDraws]


class _SamplingRunner(Protocol):
    vllm_config: Any
    input_batch: _SeededBatch
    requests: Mapping[str, _SampledRequest]


def _states_by_position(request: _SampledRequest) -> dict[int, object]:
    return {}


class DroppedSamples:
    def __init__(self, runner: _SamplingRunner) -> None:
        self._runner, config = runner, runner.vllm_config
        self._stages = config.parallel_config.pipeline_parallel_size
        self._has_drafts = config.speculative_config is not None

    def update_states(self, update: Inner[Result], scheduler_output: SchedulerOutput) -> Result:
        runner, cached = self._runner, scheduler_output.scheduled_cached_reqs
        for request_id in cached.resumed_req_ids:
            if not cached.num_output_tokens[cached.req_ids.index(request_id)]:
                runner.requests[request_id].output_token_ids.clear()
        for new in scheduler_output.scheduled_new_reqs:
            if (known := runner.requests.get(new.req_id)) and known.generator:
                self._start_turn(known.generator, known, new)
        result = update(scheduler_output)
        for index, generator in runner.input_batch.generators.items():
            request = runner.requests[request_id := runner.input_batch.req_ids[index]]
            reaches = request.num_computed_tokens + scheduler_output.num_scheduled_tokens[request_id]
            # Past the first token, drafts leave the position unknown here, and their draws never repeat.
            if reaches >= request.num_tokens and not (self._has_drafts and request.output_token_ids):
                self._rewind_or_note(generator, request)
        return result

    def _start_turn(self, generator: _SeededDraws, session: _SampledRequest, new: NewRequestData) -> None:
        """A step may have sampled past the last turn. That turn ended at the first token not computed.

        vllm-omni can replace a session's prompt, and then samples other tokens at the same positions.
        """
        if self._stages > 1 and len(new.prompt_token_ids or ()) == session.num_prompt_tokens:
            return  # It is no turn, but a request that resumes as a new one.
        states = state_of(session, _states_by_position)
        goes_on = new.num_computed_tokens >= session.num_prompt_tokens
        if goes_on and (state := states.get(new.num_computed_tokens + 1)) is not None:
            generator.set_state(state)
        states.clear()

    def _rewind_or_note(self, generator: _SeededDraws, request: _SampledRequest) -> None:
        states, position = state_of(request, _states_by_position), request.num_tokens
        if position in states:
            generator.set_state(states[position])
            return
        states[position] = generator.get_state()
        if len(states) > self._stages + 1:  # No more steps than that are in flight.
            del states[next(iter(states))]


def if_needed(runner: _SamplingRunner) -> DroppedSamples | None:
    config = runner.vllm_config
    overlaps = config.scheduler_config.async_scheduling or config.parallel_config.pipeline_parallel_size > 1
    if not overlaps and config.kv_transfer_config is None:
        return None
    activity.mark("scheduler.runner-state")
    return DroppedSamples(runner)
