"""Keeps a scheduler's `Flight`, and hides dropped output from the scheduler.

`attach(scheduler, Tracker)` gives any patch the one record of the steps in flight.

The engines have their own ways to skip output, which differ by release and miscount. Once a request's
output has a fate here, they are switched off for it, so that no output is skipped twice.
"""

import copy
from typing import Any

from kv_patches.runtime import Intervention
from kv_patches.scheduler.attach import REQUEST, attach, wrap
from kv_patches.scheduler.flight import Fate, Flight
from kv_patches.scheduler.prompt_logprobs import PromptLogprobs

DROPPED = Intervention("stale_outputs_dropped", "Stale outputs that were dropped")

# Counts of output to skip: up to 0.26, and from 0.27 (which vllm-ascend 0.26 backports).
_SKIP_COUNTERS = ("async_tokens_to_discard", "num_stale_output_tokens")
# Counts of scheduled tokens that each step's output takes back, dropped or not.
_IN_FLIGHT_COUNTERS = ("num_in_flight_tokens", "num_stale_output_tokens")


class Tracker:
    SEAMS = (
        "Scheduler.schedule(...)",
        "Scheduler.update_from_output(scheduler_output, model_runner_output)",
        "Scheduler.requests",
        "vllm.v1.core.sched.output:SchedulerOutput.num_scheduled_tokens",
        f"{REQUEST}.num_output_placeholders",
        f"{REQUEST}.spec_token_ids",
        *PromptLogprobs.SEAMS,
    )

    def __init__(self, scheduler: Any) -> None:
        self.flight = Flight()
        self._scheduler = scheduler
        wrap(scheduler, "schedule", self._schedule)
        wrap(scheduler, "update_from_output", self._update)
        attach(scheduler, PromptLogprobs)

    def keep(self, request: Any) -> None:
        self._take_over(request, Fate.KEEP)

    def drop(self, request: Any) -> None:
        """The request's output in flight is never seen. The caller sets `num_computed_tokens`."""
        self._take_over(request, Fate.DROP)

    def _take_over(self, request: Any, fate: Fate) -> None:
        self.flight.mark(request.request_id, fate)
        request.spec_token_ids = []
        for counter in ("num_output_placeholders", "num_output_placeholder_steps", *_SKIP_COUNTERS):
            if vars(request).get(counter):
                setattr(request, counter, 0)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        batch = schedule(*args, **kwargs)
        self.flight.launch(batch)
        return batch

    def _update(
        self, update: Any, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = self.flight.land(scheduler_output)
        if step is not None and step.fates:
            scheduler_output = self._without_dropped(scheduler_output, step.fates)
        return update(scheduler_output, model_runner_output, *args, **kwargs)

    def _without_dropped(self, batch: Any, fates: dict[str, Fate]) -> Any:
        dropped = [request_id for request_id, fate in fates.items() if fate is not Fate.KEEP]
        if not dropped:
            return batch
        shares = _Shares(batch.num_scheduled_tokens)
        for request_id in dropped:
            tokens = shares.hidden[request_id] = shares.pop(request_id)
            DROPPED.record("dropped the stale output of request %r", request_id)
            request = self._scheduler.requests.get(request_id)
            if request is not None and fates[request_id] is Fate.DROP:
                for counter in _IN_FLIGHT_COUNTERS:
                    if count := vars(request).get(counter):
                        setattr(request, counter, count - tokens)
        batch = copy.copy(batch)
        batch.num_scheduled_tokens = shares
        return batch


def empty_step(scheduler: Any, schedule: Any, *args: Any, **kwargs: Any) -> Any:
    """A step that runs no request, and still carries the news of finishes and transfers."""
    budget, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
    try:
        return schedule(*args, **kwargs)
    finally:
        scheduler.max_num_scheduled_tokens = budget


class _Shares(dict[str, int]):
    """Tokens by request. A hidden request is in no loop, but can be looked up, as routed experts need."""

    def __init__(self, shares: dict[str, int]) -> None:
        super().__init__(shares)
        self.hidden: dict[str, int] = {}

    def __missing__(self, request_id: str) -> int:
        return self.hidden[request_id]
