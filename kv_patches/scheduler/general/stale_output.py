"""Symptom: after a preemption or a cache reset, a stream repeats or skips tokens, or the engine dies.

Cause: with async scheduling or pipeline parallelism, a request can be preempted while steps that
include it are still running. The scheduler then applies their output, which is stale, to counters
that it has reset, or resumes the request and samples the same position twice. It also matches output
to requests by id, so a request that takes the id of one that just ended gets that one's last token.

Rules:
1. `StaleOutputs._fate` says whether a stale output is kept or dropped.
2. A kept output's tokens reach the client once and in order. It leaves the counters at zero, and the
   request does not resume until all of it is in.
3. A dropped output is hidden from the scheduler.

`PromptLogprobs` and `kv_delivery.py` each open with a fault of their own.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from kv_patches.engine import traits
from kv_patches.engine.addresses import OUTPUT, REQUEST, RUNNER_OUTPUT
from kv_patches.engine.protocols import (
    DraftTokenIds,
    ModelRunnerOutput,
    OutputsByClient,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kv_patches.engine.releases import HAS_V1_RUNNER
from kv_patches.runtime import VLLM, Cure, Inner, Intervention, Side, members, mentions, wrap
from kv_patches.scheduler import kv_delivery, releases
from kv_patches.scheduler.flight import Fate, Flight
from kv_patches.scheduler.general.progress import Parking, Progress
from kv_patches.scheduler.rules import rule

KEPT = Intervention("stale_outputs_kept", "Stale outputs that were delivered after a preemption")
DROPPED = Intervention("stale_outputs_dropped", "Stale outputs that were dropped")


class Cause(Enum):
    """How a request lost the state that its steps in flight were planned on."""

    PREEMPTION = auto()
    CACHE_RESET = auto()
    END_OF_TURN = auto()
    FAILED_LOAD = auto()
    RESTART = auto()
    REUSED_ID = auto()


class StaleOutputs:
    SEAMS = (*releases.COUNTER_SEAMS, *members(REQUEST, "spec_token_ids", "resumable"))

    def __init__(self, scheduler: Scheduler, flight: Flight, rules: dict[str, bool]) -> None:
        self.just_landed: dict[str, Fate] = {}
        """The stale outputs of the latest step to come back."""
        self._scheduler, self._flight, self._rules = scheduler, flight, rules
        self._is_async = any(cls.__name__ == "AsyncScheduler" for cls in type(scheduler).__mro__)

    def _fate(self, request: Request, cause: Cause, engine_drops: bool | None) -> Fate | None:
        """Decides a stale output's fate, by the table in docs/scheduler.md. None leaves it to the engine."""
        scheduler, rules = self._scheduler, self._rules
        if cause is Cause.REUSED_ID:
            return Fate.ORPHAN
        if cause in (Cause.FAILED_LOAD, Cause.RESTART, Cause.CACHE_RESET, Cause.END_OF_TURN):
            return Fate.DROP
        if request.resumable and (rules["scheduler.streaming-input"] or rules["scheduler.stale-output"]):
            return Fate.DROP
        if rules["scheduler.kv-delivery"] and (
            kv_delivery.is_required(scheduler.connector) or releases.feeds_next_stage(scheduler, request)
        ):
            return Fate.DROP
        if rules["scheduler.ascend-stale-output"] and engine_drops is None:
            return None if traits.sends_in_forward_pass(scheduler.connector) else Fate.DROP
        if rules["scheduler.stale-output"]:
            return Fate.DROP if engine_drops else Fate.KEEP
        return None

    def decide(self, request: Request, cause: Cause, engine_drops: bool | None = None) -> Fate | None:
        """Gives all of the request's output in flight its fate. The caller sets `num_computed_tokens`."""
        fate = self._fate(request, cause, engine_drops)
        if fate is not None:
            self._flight.mark(request.request_id, fate)
            request.spec_token_ids = []
            releases.expect_no_output(request)
        return fate

    def add_request(self, add: Inner[None], request: Request) -> None:
        # An id that the scheduler knows is the next chunk of a streaming session.
        if request.request_id not in self._scheduler.requests:
            if self._flight.carries(request.request_id):
                self.decide(request, Cause.REUSED_ID)
            # vllm-omni turns a notice that an id has finished into an abort of whoever has it.
            if notices := self._scheduler.finished_req_ids_dict:
                notices.get(request.client_index, set()).discard(request.request_id)
        return add(request)

    def reset_prefix_cache(self, reset: Inner[bool], reset_running_requests: bool = False) -> bool:
        requests, running = self._scheduler.requests, list(self._scheduler.running)
        try:
            return reset(reset_running_requests)
        finally:  # A reset that raises has preempted them all the same.
            if reset_running_requests:
                for request in {
                    *running,
                    *(requests[name] for name in self._flight.kept() & requests.keys()),
                }:
                    self.decide(request, Cause.CACHE_RESET)

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Makes a pass treat a preempted request as blocked while it waits for a kept output."""

        def may_be_blocked(is_blocked: Inner[bool], status: Enum) -> bool:
            return status.name == "PREEMPTED" or is_blocked(status)

        def may_resume(promote: Inner[bool], request: Request) -> bool:
            if request.status.name == "PREEMPTED":
                return not self._flight.awaits(request.request_id)
            return promote(request)

        with (
            wrap(self._scheduler, "_is_blocked_waiting_status", may_be_blocked),
            wrap(self._scheduler, "_try_promote_blocked_waiting_request", may_resume),
        ):
            yield

    def without_dropped(self, batch: SchedulerOutput) -> SchedulerOutput:
        dropped = {name: fate for name, fate in self.just_landed.items() if fate is not Fate.KEEP}
        if not dropped:
            return batch
        batch = copy.copy(batch)
        batch.num_scheduled_tokens = visible = _VisibleTokens(batch.num_scheduled_tokens)
        for request_id, fate in dropped.items():
            tokens = visible.hidden[request_id] = visible.pop(request_id)
            DROPPED.record("dropped the stale output of request %r", request_id)
            if fate is Fate.DROP and request_id in self._scheduler.requests:
                releases.count_as_landed(self._scheduler.requests[request_id], tokens)
        return batch

    @contextmanager
    def keeping(self, batch: SchedulerOutput, output: ModelRunnerOutput) -> Iterator[None]:
        """Wraps the update that takes in a step's kept outputs."""
        requests = self._scheduler.requests
        kept = [
            requests[name]
            for name, fate in self.just_landed.items()
            if fate is Fate.KEEP and name in requests and not requests[name].is_finished()
        ]
        for request in kept:
            KEPT.record("delivered the stale output of preempted request %r", request.request_id)
            request.num_output_placeholders = self._placeholders_for(request.request_id, batch, output)
        yield
        for request in kept:
            request.num_output_placeholders = 0
            request.spec_token_ids = []
        if finished := [request for request in kept if request.is_finished()]:
            self._scheduler.skipped_waiting.remove_requests(finished)

    def _placeholders_for(self, request_id: str, batch: SchedulerOutput, output: ModelRunnerOutput) -> int:
        sampled = output.sampled_token_ids
        new_tokens = len(sampled[output.req_id_to_index[request_id]]) if sampled else 0
        drafts = len(batch.scheduled_spec_decode_tokens.get(request_id, ()))
        rejected_drafts = drafts + 1 - new_tokens if drafts and new_tokens else 0
        taken_by_the_update = rejected_drafts + (new_tokens if self._is_async else 0)
        # With nothing computed, what is left is how far back the grammar looks for the end of reasoning.
        return taken_by_the_update + new_tokens

    def take_fresh_drafts(self, take: Inner[None], draft_token_ids: DraftTokenIds) -> None:
        """Ignores the draft tokens of a request whose output is stale.

        Drafts that follow a stale output would be scheduled with no token before them.
        """
        if self.just_landed:
            pairs = zip(draft_token_ids.req_ids, draft_token_ids.draft_token_ids, strict=True)
            fresh = {name: drafts for name, drafts in pairs if name not in self.just_landed}
            draft_token_ids = copy.copy(draft_token_ids)
            draft_token_ids.req_ids, draft_token_ids.draft_token_ids = list(fresh), list(fresh.values())
        return take(draft_token_ids)


class _VisibleTokens(dict[str, int]):
    """A batch's token counts by request, with some requests hidden from iteration.

    A hidden request can still be looked up by its id, which the code for routed experts does.
    """

    def __init__(self, tokens: dict[str, int]) -> None:
        super().__init__(tokens)
        self.hidden: dict[str, int] = {}

    def __missing__(self, request_id: str) -> int:
        return self.hidden[request_id]


class PromptLogprobs:
    """Symptom: a request that was preempted comes back without its prompt logprobs.

    Cause: the V1 model runner sends them once, with the first token. If that output is dropped as
    stale, they go with it.

    Rule: prompt logprobs that reached no client travel with the request's next token.
    """

    SEAMS = members(RUNNER_OUTPUT, "prompt_logprobs_dict", "sampled_token_ids", "req_ids")

    def __init__(self, scheduler: Scheduler) -> None:
        self.undelivered: dict[Request, dict[str, object]] = {}
        """By request and field of the runner's output."""
        self._scheduler = scheduler
        self._fields = releases.prompt_logprobs_fields()

    def add_undelivered(self, output: ModelRunnerOutput) -> None:
        sampled = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        for request in list(self.undelivered):
            if request.is_finished():
                del self.undelivered[request]
            elif sampled.get(request.request_id):
                for name, logprobs in self.undelivered.pop(request).items():
                    # The V2 runner computes them again, and its own are as good.
                    setattr(output, name, {request.request_id: logprobs, **getattr(output, name)})

    def hold_back_undelivered(
        self, output: ModelRunnerOutput, results: OutputsByClient, fates: dict[str, Fate]
    ) -> None:
        for name in self._fields:
            if not (sent := getattr(output, name)):
                continue
            answered = {each.request_id for result in results.values() for each in result.outputs}
            for request_id in sent.keys() - answered:
                request = self._scheduler.requests.get(request_id)
                # An orphan's logprobs are those of the request that had the id before.
                if request and sent[request_id] is not None and fates.get(request_id) is not Fate.ORPHAN:
                    self.undelivered.setdefault(request, {})[name] = sent[request_id]


# A patch that drops output at a preemption can starve requests and lose prompt logprobs. It can also
# hang PP, so each needs scheduler.runner-state.
DROPPING_RULES = ("scheduler.kv-both-livelock", "scheduler.prompt-logprobs")
DROPPING_SEAMS = (*StaleOutputs.SEAMS, *Progress.SEAMS, *PromptLogprobs.SEAMS)
KEEPING_SEAMS = (
    *Parking.SEAMS,
    "_is_blocked_waiting_status(status)",
    "_try_promote_blocked_waiting_request(request)",
    "vllm.v1.core.sched.async_scheduler:AsyncScheduler",
    f"{OUTPUT}:SchedulerOutput.scheduled_spec_decode_tokens",
    f"{RUNNER_OUTPUT}.req_id_to_index",
)

PATCH = rule(
    name="scheduler.stale-output",
    symptom="After a preemption or a cache reset, a stream repeats or skips tokens, or the engine dies",
    upstream=(Cure(releases.STALE_OUTPUT_FIX), "https://github.com/vllm-project/vllm-ascend/pull/14723"),
    tested=VLLM.tested(">=0.18,<0.27"),
    not_needed={"this build tracks stale output itself": releases.TRACKS_STALE_OUTPUT},
    needs=("scheduler.runner-state", "scheduler.ascend-copies"),
    brings=(*DROPPING_RULES, "scheduler.parked-request"),
    messages=("assert request.num_output_placeholders >= 0",),
    cause="A step that was in flight during a preemption was applied to the request after its reset",
)

KV_DELIVERY_PATCH = rule(
    name="scheduler.kv-delivery",
    symptom="A prefill server under memory pressure answers 200, and the decode server hangs or dies",
    upstream=(Cure(releases.KV_DELIVERY_FIX),),
    tested=VLLM.tested(">=0.18,<0.27"),
    not_needed={"this build's scheduler honours requires_kv_delivery": releases.HONOURS_KV_DELIVERY},
    needs=("scheduler.runner-state", "scheduler.negative-counter", "scheduler.ascend-copies"),
    brings=DROPPING_RULES,
    cause="The prefill server preempted the request in its last step, and handed off no blocks for it",
    side=Side.PREFILL,
    messages=traits.UNDELIVERED_MESSAGES,
)

PROMPT_LOGPROBS_PATCH = rule(
    name="scheduler.prompt-logprobs",
    symptom="A request that was preempted on a prefill server comes back without its prompt logprobs",
    upstream=(releases.KV_DELIVERY_FIX,),
    tested=VLLM.tested(">=0.27,<0.35"),
    not_needed={
        "the patches that drop stale output on this build carry them over": ~releases.TRACKS_STALE_OUTPUT,
        "this build has only the V2 runner, which computes them again": ~HAS_V1_RUNNER
        & mentions("vllm.v1.worker.gpu.sample.prompt_logprob", "resumed_after_prompt"),
    },
    side=Side.PREFILL,
)

# It takes ids that repeat, as with VLLM_DISABLE_REQUEST_ID_RANDOMIZATION=1.
REUSED_ID_PATCH = rule(
    name="scheduler.reused-id",
    symptom="A request that reuses the id of one that just ended gets that one's last token",
    upstream=(releases.STALE_OUTPUT_FIX,),
    tested=VLLM.tested(">=0.18"),
)
