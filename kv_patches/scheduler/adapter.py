"""Connects the rules to one scheduler: one wrapper on each engine method, which calls them in order.

The wrappers are on the *instance*. vllm-ascend and vllm-omni derive schedulers that override a method
without calling vLLM's, and replace methods at any time. A wrapper on the instance is outermost
whatever the class does.

A rule that is off, or whose fault this server cannot have, is None. A method that no rule needs is
not wrapped.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from kv_patches.runtime import wrap
from kv_patches.scheduler import releases, runner_state, sessions
from kv_patches.scheduler.attach import ENABLED, Rule
from kv_patches.scheduler.block_ownership import BlockOwnership
from kv_patches.scheduler.deferred_frees import DeferredFrees
from kv_patches.scheduler.failed_loads import FailedLoads
from kv_patches.scheduler.flight import Fate, Flight
from kv_patches.scheduler.load_deadlock import LoadOrder
from kv_patches.scheduler.preemption_storm import Shortage
from kv_patches.scheduler.prompt_logprobs import PromptLogprobs
from kv_patches.scheduler.protocols import (
    ModelRunnerOutput,
    OutputsByClient,
    Request,
    Scheduler,
    SchedulerOutput,
)
from kv_patches.scheduler.stale_output import Cause, StaleOutputs
from kv_patches.scheduler.unwritten_blocks import evict_unwritten_blocks
from kv_patches.scheduler.waiting import Parking, Progress, Restarts, Unloading, skipping

Result = TypeVar("Result")


def steps_overlap(scheduler: Scheduler) -> bool:
    config = scheduler.vllm_config
    return bool(config.scheduler_config.async_scheduling) or config.parallel_config.pipeline_parallel_size > 1


def is_async_pipeline(scheduler: Scheduler) -> bool:
    config = scheduler.vllm_config
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    return is_pipeline and config.scheduler_config.async_scheduling and releases.uses_v1_runner(scheduler)


def has_drafts_in_one_stage(scheduler: Scheduler) -> bool:
    """With PP every request sits out steps, so a runner that has drafts there is made for that."""
    config = scheduler.vllm_config
    return config.speculative_config is not None and config.parallel_config.pipeline_parallel_size == 1


def rules_for(scheduler: Scheduler) -> set[Rule]:
    """The enabled rules whose fault this server can have."""
    config, overlap, connector = scheduler.vllm_config, steps_overlap(scheduler), scheduler.connector
    transfers = connector is not None
    loads_race_steps = overlap and transfers and config.kv_transfer_config.is_kv_consumer
    can_have_fault: dict[Rule, Callable[[], bool]] = {
        Rule.STALE_OUTPUT: lambda: overlap,
        Rule.KV_DELIVERY: lambda: overlap and (transfers or releases.is_omni_stage(scheduler)),
        Rule.SILENT_PREEMPTIONS: lambda: overlap,
        Rule.REUSED_ID: lambda: overlap or releases.is_omni_stage(scheduler),
        Rule.PROMPT_LOGPROBS: lambda: overlap,
        Rule.PROGRESS: lambda: overlap,
        Rule.PARKING: lambda: overlap,
        # Accepted drafts run past a stop token, as a step in flight does.
        Rule.STREAMING_INPUT: lambda: overlap or config.speculative_config is not None,
        Rule.QUEUED_SESSION: lambda: sessions.can_unload(connector),
        Rule.UNWRITTEN_BLOCKS: lambda: scheduler.policy.name == "PRIORITY",
        Rule.RUNNER_STATE: lambda: is_async_pipeline(scheduler) or has_drafts_in_one_stage(scheduler),
        Rule.BLOCK_OWNERSHIP: lambda: transfers,
        Rule.POLLING: lambda: transfers,
        Rule.DEFERRED_FREE: lambda: loads_race_steps,
        Rule.WINDOW_DEFERRED_FREE: lambda: loads_race_steps and releases.drops_blocks_as_it_goes(scheduler),
        Rule.PREEMPTION_STORM: lambda: loads_race_steps,
        Rule.FAILED_LOADS: lambda: transfers,
        Rule.LOAD_DEADLOCK: lambda: transfers,
    }
    return {rule for rule in ENABLED if can_have_fault[rule]()}


class Adapter:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.rules = rules = rules_for(scheduler)
        self.overlap = steps_overlap(scheduler)
        self.flight = flight = Flight()
        self.stale = stale = StaleOutputs(scheduler, flight, rules)
        self.unloading = unloading = Unloading(scheduler)
        self.restarts = restarts = Restarts(scheduler, lambda request: stale.decide(request, Cause.RESTART))

        def on(rule: Rule, make: Callable[..., Result], *args: object) -> Result | None:
            return make(scheduler, *args) if rule in rules else None

        self.logprobs = on(Rule.PROMPT_LOGPROBS, PromptLogprobs)
        self.progress = on(Rule.PROGRESS, Progress, flight)
        self.parking = on(Rule.PARKING, Parking, flight)
        self.turn_ends = on(Rule.STREAMING_INPUT, sessions.TurnEnds, stale, unloading)
        self.sessions = on(Rule.QUEUED_SESSION, sessions.QueuedSessions, flight, unloading)
        self.ownership = on(Rule.BLOCK_OWNERSHIP, BlockOwnership)
        self.failed_loads = on(Rule.FAILED_LOADS, FailedLoads, flight, stale, unloading, restarts)
        self.load_order = on(Rule.LOAD_DEADLOCK, LoadOrder, flight, unloading)
        defers_frees = rules & {Rule.DEFERRED_FREE, Rule.WINDOW_DEFERRED_FREE, Rule.PREEMPTION_STORM}
        self.frees = DeferredFrees(scheduler, flight) if defers_frees else None
        self.shortage = on(Rule.PREEMPTION_STORM, Shortage, self.frees)
        self.resumes_as_new = Rule.RUNNER_STATE in rules and is_async_pipeline(scheduler)
        self.sat_out = on(Rule.RUNNER_STATE, runner_state.SatOut, restarts)
        self._wrap_methods()

    def _wrap_methods(self) -> None:
        scheduler, rules, stale = self.scheduler, self.rules, self.stale
        manager = scheduler.kv_cache_manager
        follows_steps = self.overlap and bool(rules - {Rule.UNWRITTEN_BLOCKS})
        if follows_steps or self.sessions or self.failed_loads or self.load_order or self.sat_out:
            wrap(scheduler, "schedule", self._schedule)
        if follows_steps or self.ownership or self.failed_loads:
            wrap(scheduler, "update_from_output", self._update_from_output)
        if self.progress or self.parking or Rule.UNWRITTEN_BLOCKS in rules:
            wrap(scheduler, "_preempt_request", self._preempt_request)
        if self.turn_ends or self.sessions:
            wrap(scheduler, "_update_request_as_session", self._update_request_as_session)

        # The other methods concern one rule each.
        if Rule.STALE_OUTPUT in rules:
            wrap(scheduler, "reset_prefix_cache", stale.reset_prefix_cache)
            wrap(scheduler, "_is_blocked_waiting_status", stale.may_be_blocked)
            wrap(scheduler, "_try_promote_blocked_waiting_request", stale.may_resume)
            wrap(scheduler, "update_draft_token_ids", stale.take_fresh_drafts)
        if Rule.REUSED_ID in rules:
            wrap(scheduler, "add_request", stale.add_request)
        if self.turn_ends:
            wrap(scheduler, "_handle_stopped_request", self.turn_ends.handle_stop)
        if self.ownership:
            wrap(scheduler, "_free_request", self.ownership.finish)
            wrap(scheduler, "_connector_finished", self.ownership.ask_connector)
            wrap(scheduler, "_free_blocks", self.ownership.free)
            wrap(scheduler, "_update_from_kv_xfer_finished", self.ownership.take_reports)
            if Rule.POLLING in rules:
                wrap(scheduler, "has_finished_requests", self.ownership.needs_a_step)
        if self.failed_loads:
            wrap(scheduler, "_handle_invalid_blocks", self.failed_loads.on_failed_blocks)
            if releases.names_failed_requests(scheduler):
                wrap(scheduler, "_handle_failed_recving", self.failed_loads.on_failed_requests)
        if self.frees:
            wrap(manager, "reset_prefix_cache", self.frees.reset_prefix_cache)
            if Rule.DEFERRED_FREE in rules:
                wrap(manager, "free", self.frees.free_request)
            if Rule.WINDOW_DEFERRED_FREE in rules:
                wrap(manager.block_pool, "free_blocks", self.frees.free_blocks)

    def _schedule(
        self, schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        progress, restarts = self.progress, self.restarts
        loads = self.load_order if self.load_order and self.load_order.has_work() else None
        shortage = self.shortage if self.shortage and self.shortage.is_possible() else None
        skipped = shortage.finishing() if shortage else []
        if self.sat_out and self.sat_out.awaiting_tokens:
            skipped += self.sat_out.still_awaiting_tokens()
        is_empty = bool(progress and progress.needs_empty_step())

        if is_empty or loads or shortage or skipped or restarts.pending or self.unloading.without_load:
            with ExitStack() as for_this_pass:
                if restarts.pending:
                    for_this_pass.enter_context(restarts.around_pass())
                if self.unloading.without_load:
                    for_this_pass.enter_context(self.unloading.declining_loads())
                if loads:
                    for_this_pass.enter_context(loads.serving_loaded_first())
                if shortage:
                    manager = self.scheduler.kv_cache_manager
                    for_this_pass.enter_context(wrap(manager, "allocate_slots", shortage.allocate_slots))
                if skipped:
                    for_this_pass.enter_context(skipping(skipped))
                if is_empty:
                    for_this_pass.enter_context(self._empty_step())
                batch = self._run_pass(schedule, args, kwargs)
                restarts.announce(batch)
        else:
            batch = self._run_pass(schedule, args, kwargs)

        if self.resumes_as_new and batch.scheduled_cached_reqs.resumed_req_ids:
            runner_state.resume_as_new(self.scheduler, batch)
        if self.sat_out:
            self.sat_out.after_pass(batch)
        if self.frees:
            self.frees.hide_common_prefix(batch)
        if self.overlap:
            self.flight.launch(batch)
        if self.parking and self.parking.preempted:
            self.parking.unpark()
        if loads:
            loads.after_pass(batch)
        if self.sessions and not (self.scheduler.running or is_empty):
            self.sessions.unload_queued()
        return batch

    def _run_pass(
        self, schedule: Callable[..., SchedulerOutput], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> SchedulerOutput:
        if self.progress:
            # A cache reset or a restart can preempt everything too, but outside a pass, and only once.
            self.progress.emptied = False
        batch = schedule(*args, **kwargs)
        if self.progress and self.progress.emptied:
            self.progress.stop_overlapping()
        return batch

    @contextmanager
    def _empty_step(self) -> Iterator[None]:
        """A step that runs no request, and still tells the ranks of finishes and transfers."""
        scheduler = self.scheduler
        budget, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
        try:
            yield
        finally:
            scheduler.max_num_scheduled_tokens = budget

    def _preempt_request(
        self, preempt: Callable[..., Result], request: Request, *args: Any, **kwargs: Any
    ) -> Result:
        if Rule.UNWRITTEN_BLOCKS in self.rules:
            evict_unwritten_blocks(self.scheduler, request)
        result = preempt(request, *args, **kwargs)
        # vLLM's own fix, and vllm-ascend's backport of it, say in this argument what they want.
        engine_drops = kwargs.get("drop_stale_output")
        fate = self.stale.decide(request, Cause.PREEMPTION, engine_drops)
        if self.parking:
            self.parking.preempted.add(request)
        if self.progress:
            self.progress.note_preemption(request, dropped=fate is Fate.DROP or bool(engine_drops))
        return result

    def _update_request_as_session(self, update: Callable[[Request], Result], session: Request) -> Result:
        result = update(session)
        if self.turn_ends:
            self.turn_ends.start_turn(session)
        if self.sessions:
            self.sessions.start_turn()
        return result

    def _update_from_output(
        self,
        update: Callable[..., OutputsByClient],
        scheduler_output: SchedulerOutput,
        model_runner_output: ModelRunnerOutput,
        *args: Any,
        **kwargs: Any,
    ) -> OutputsByClient:
        batch, output = scheduler_output, model_runner_output
        fates = self.stale.just_landed = self.flight.land(batch)
        if self.failed_loads:
            self.failed_loads.landing = batch
        if self.ownership and self.ownership.holds.by_request:
            self.ownership.end_extractions(output)
        if self.logprobs and self.logprobs.undelivered:
            self.logprobs.add_undelivered(output)

        if fates:
            with self.stale.keeping(batch, output):
                results = update(self.stale.without_dropped(batch), output, *args, **kwargs)
        else:
            results = update(batch, output, *args, **kwargs)

        if self.logprobs:
            self.logprobs.hold_back_undelivered(output, results, fates)
        if self.progress and self.progress.one_at_a_time:
            self.progress.note_outputs(results)
        if self.ownership and self.ownership.holds.by_request:
            self.ownership.end_overdue_holds()
            if Rule.POLLING in self.rules and not batch.total_num_scheduled_tokens:
                self.ownership.rest_while_polling()
        if self.frees:
            self.frees.release_landed()
        return results
