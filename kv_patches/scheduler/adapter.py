"""Connects the rules to one scheduler: one wrapper on each engine method, which calls them in order.

The wrappers are on the *instance*. vllm-ascend and vllm-omni derive schedulers that override a method
without calling vLLM's, and replace methods at any time. A wrapper on the instance is outermost
whatever the class does.

A rule that is off, or whose fault this server cannot have, is None. A method that no rule needs is
not wrapped.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from kv_patches.engine.protocols import (
    ModelRunnerOutput,
    OutputsByClient,
    Request,
    Result,
    Scheduler,
    SchedulerOutput,
)
from kv_patches.engine.targets import SCHEDULER
from kv_patches.runtime import Patch, Row, Sign, activity, state_of, wrap
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import local_prefill, proved, releases, runner_state, sessions, skipped_adapters
from kv_patches.scheduler.attach import ENABLED
from kv_patches.scheduler.block_ownership import POLLING, BlockOwnership
from kv_patches.scheduler.deferred_frees import PRODUCER_RULE, DeferredFrees, Shortage, producer_loads
from kv_patches.scheduler.failed_loads import FailedLoads
from kv_patches.scheduler.flight import Fate, Flight
from kv_patches.scheduler.held_transfers import HeldTransfers
from kv_patches.scheduler.load_deadlock import RESERVING, LoadOrder
from kv_patches.scheduler.places import Places
from kv_patches.scheduler.request_errors import RequestErrors
from kv_patches.scheduler.stale_output import Cause, PromptLogprobs, StaleOutputs
from kv_patches.scheduler.unwritten_blocks import evict_unwritten_blocks
from kv_patches.scheduler.waiting import Parking, Progress, Restarts, Unloading, skipping


def steps_overlap(scheduler: Scheduler) -> bool:
    config = scheduler.vllm_config
    return bool(config.scheduler_config.async_scheduling) or config.parallel_config.pipeline_parallel_size > 1


def is_async_pipeline(scheduler: Scheduler) -> bool:
    config = scheduler.vllm_config
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    return is_pipeline and config.scheduler_config.async_scheduling and releases.uses_v1_runner(scheduler)


def has_drafts_in_one_stage(scheduler: Scheduler) -> bool:
    """Whether the server has drafts and no PP. With PP, a runner expects requests to sit out steps."""
    config = scheduler.vllm_config
    return config.speculative_config is not None and config.parallel_config.pipeline_parallel_size == 1


def rules_for(scheduler: Scheduler) -> dict[str, bool]:
    """For each rule, whether it is enabled and this server can have its fault."""
    config, overlap, connector = scheduler.vllm_config, steps_overlap(scheduler), scheduler.connector
    transfers = connector is not None
    on_consumer = overlap and transfers and config.kv_transfer_config.is_kv_consumer
    on_producer = overlap and transfers and not on_consumer and producer_loads(scheduler)
    loads_race_steps = on_consumer or on_producer
    can_have_fault: dict[str, Callable[[], bool]] = {
        "scheduler.stale-output": lambda: overlap,
        "scheduler.kv-delivery": lambda: overlap and (transfers or releases.is_omni_stage(scheduler)),
        "scheduler.ascend-stale-output": lambda: overlap,
        "scheduler.reused-id": lambda: overlap or releases.is_omni_stage(scheduler),
        "scheduler.prompt-logprobs": lambda: overlap,
        "scheduler.kv-both-livelock": lambda: overlap,
        "scheduler.parked-request": lambda: overlap,
        # Accepted drafts run past a stop token, as a step in flight does.
        "scheduler.streaming-input": lambda: overlap or config.speculative_config is not None,
        "scheduler.queued-session": lambda: (
            sessions.can_unload(connector) and proved.may_start_again(scheduler)
        ),
        "scheduler.unwritten-blocks": lambda: scheduler.policy.name == "PRIORITY",
        "scheduler.runner-state": lambda: is_async_pipeline(scheduler) or has_drafts_in_one_stage(scheduler),
        "worker.block-ownership": lambda: transfers,
        POLLING: lambda: transfers,
        "worker.deferred-free": lambda: on_consumer,
        PRODUCER_RULE: lambda: on_producer and not releases.defers_frees(scheduler),
        "worker.window-deferred-free": lambda: loads_race_steps and bool(releases.window_groups(scheduler)),
        "worker.preemption-storm": lambda: on_consumer,
        "worker.failed-loads": lambda: transfers,
        "worker.load-deadlock": lambda: transfers,
        RESERVING: lambda: transfers,
        local_prefill.RULE: lambda: transfers,
    }
    return {rule: rule in ENABLED and can_have_fault[rule]() for rule in can_have_fault}


class Adapter:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.rules = rules = rules_for(scheduler)
        for name in filter(rules.get, rules):
            activity.mark(name)
        self.overlap = steps_overlap(scheduler)
        self.errors = state_of(scheduler, RequestErrors)
        self.places = state_of(scheduler, Places)
        self.flight = flight = Flight()
        self.stale = stale = StaleOutputs(scheduler, flight, rules)
        self.unloading = unloading = Unloading(scheduler)
        self.restarts = restarts = Restarts(scheduler, lambda request: stale.decide(request, Cause.RESTART))

        def on(rule: str, make: Callable[..., Result], *args: object) -> Result | None:
            return make(scheduler, *args) if rules[rule] else None

        self.logprobs = on("scheduler.prompt-logprobs", PromptLogprobs)
        self.progress = on("scheduler.kv-both-livelock", Progress, flight)
        self.parking = on("scheduler.parked-request", Parking, flight)
        self.turn_ends = on("scheduler.streaming-input", sessions.TurnEnds, stale, unloading)
        self.sessions = on("scheduler.queued-session", sessions.QueuedSessions, flight, unloading)
        self.ownership = on("worker.block-ownership", BlockOwnership)
        self.held = HeldTransfers(scheduler, self.ownership.holds) if self.ownership else None
        self.failed_loads = on("worker.failed-loads", FailedLoads, flight, stale, unloading, restarts)
        self.load_order = on("worker.load-deadlock", LoadOrder, flight, unloading, rules[RESERVING])
        self.prefills = on(local_prefill.RULE, state_of, local_prefill.LocalPrefill)
        # On a consumer, the other two rules that defer frees bring the first.
        defers = any(
            map(rules.get, ("worker.preemption-storm", "worker.window-deferred-free", PRODUCER_RULE))
        )
        self.frees = DeferredFrees(scheduler, flight) if defers else None
        self.shortage = Shortage(scheduler, self.frees) if self.frees else None
        self.resumes_as_new = rules["scheduler.runner-state"] and is_async_pipeline(scheduler)
        self.sat_out = on("scheduler.runner-state", runner_state.SatOut, restarts)
        self._wrap_methods()

    def _wrap_methods(self) -> None:
        scheduler, rules, stale = self.scheduler, self.rules, self.stale
        manager = scheduler.kv_cache_manager
        follows_steps = self.overlap and any(rules[r] for r in rules if r != "scheduler.unwritten-blocks")
        may_fail_requests = scheduler.connector is not None
        if follows_steps or may_fail_requests or self.sessions or self.sat_out:
            wrap(scheduler, "schedule", self._schedule)
        if follows_steps or may_fail_requests or self.ownership or self.turn_ends:
            wrap(scheduler, "update_from_output", self._update_from_output)
        if self.progress or self.parking or rules["scheduler.unwritten-blocks"]:
            wrap(scheduler, "_preempt_request", self._preempt_request)
        if self.turn_ends or self.sessions:
            wrap(scheduler, "_update_request_as_session", self._update_request_as_session)
        if self.failed_loads or self.prefills:
            wrap(scheduler, "_handle_invalid_blocks", self._handle_invalid_blocks)

        # The other methods concern one rule each.
        if rules["scheduler.stale-output"]:
            wrap(scheduler, "reset_prefix_cache", stale.reset_prefix_cache)
            wrap(scheduler, "_is_blocked_waiting_status", stale.may_be_blocked)
            wrap(scheduler, "_try_promote_blocked_waiting_request", stale.may_resume)
            wrap(scheduler, "update_draft_token_ids", stale.take_fresh_drafts)
        if rules["scheduler.reused-id"]:
            wrap(scheduler, "add_request", stale.add_request)
        if self.turn_ends:
            wrap(scheduler, "_handle_stopped_request", self.turn_ends.handle_stop)
        if self.ownership:
            wrap(scheduler, "_free_request", self.ownership.finish)
            wrap(scheduler, "_connector_finished", self.ownership.ask_connector)
            wrap(scheduler, "_free_blocks", self.ownership.free)
            wrap(scheduler, "_update_from_kv_xfer_finished", self.ownership.take_reports)
            if rules[POLLING]:
                wrap(scheduler, "has_finished_requests", self.ownership.needs_a_step)
        if self.failed_loads and releases.names_failed_requests(scheduler):
            wrap(scheduler, "_handle_failed_recving", self.failed_loads.on_failed_requests)
        if self.frees:
            wrap(manager, "reset_prefix_cache", self.frees.reset_prefix_cache)
            if rules["worker.deferred-free"] or rules[PRODUCER_RULE]:
                wrap(manager, "free", self.frees.free_request)
            if rules["worker.window-deferred-free"]:
                wrap(manager.block_pool, "free_blocks", self.frees.free_blocks)

    def _schedule(
        self, schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        if self.places.before_pass:
            for rule in self.places.before_pass[:]:
                rule()
        if self.errors.pending:  # A session can fail as its next input arrives, and must then be in no step.
            self.errors.end_pending()
        progress, restarts = self.progress, self.restarts
        loads = self.load_order if self.load_order and self.load_order.has_work() else None
        shortage = self.shortage if self.shortage and self.shortage.is_possible() else None
        prefills = self.prefills if self.prefills and self.prefills.has_work() else None
        skipped = shortage.finishing() if shortage else []
        if self.sat_out and self.sat_out.awaiting_tokens:
            skipped += self.sat_out.still_awaiting_tokens()
        is_empty = bool(progress and progress.one_at_a_time and self.flight.steps)
        if progress:
            # A cache reset can preempt everything too, but outside a pass, and only once.
            progress.emptied = False

        starts_again = restarts.pending or self.unloading.without_load
        if is_empty or loads or shortage or prefills or skipped or starts_again:
            manager = self.scheduler.kv_cache_manager
            with ExitStack() as for_this_pass:
                if restarts.pending:
                    for_this_pass.enter_context(restarts.around_pass())
                    if progress:
                        progress.emptied = False  # So can a restart.
                if self.unloading.without_load:
                    for_this_pass.enter_context(self.unloading.declining_loads())
                if loads:
                    for_this_pass.enter_context(loads.serving_loaded_first())
                if shortage:
                    for_this_pass.enter_context(wrap(manager, "allocate_slots", shortage.allocate_slots))
                if prefills:  # Outermost, so that the two above take no refusal for a lack of room.
                    for_this_pass.enter_context(wrap(manager, "allocate_slots", prefills.allocate_slots))
                if skipped:
                    for_this_pass.enter_context(skipping(skipped))
                    for_this_pass.enter_context(skipped_adapters.keeping_their_places(self.scheduler))
                if progress and is_empty:
                    for_this_pass.enter_context(progress.empty_step())
                batch = schedule(*args, **kwargs)
                restarts.announce(batch)
        else:
            batch = schedule(*args, **kwargs)

        if progress and progress.emptied:
            progress.stop_overlapping()
        if self.sat_out:
            if self.resumes_as_new and batch.scheduled_cached_reqs.resumed_req_ids:
                self.sat_out.after_resuming(batch)
                runner_state.resume_as_new(self.scheduler, batch)
            self.sat_out.after_pass(batch)
        if self.frees and releases.has_common_prefix(batch):
            self.frees.hide_common_prefix(batch)
        if self.overlap:
            self.flight.launch(batch)
        if self.errors.pending:
            self.errors.end_pending()
        if self.parking and self.parking.preempted:
            self.parking.unpark()
        if loads:
            loads.after_pass(batch)
            self.errors.end_pending()
        if self.sessions and not (self.scheduler.running or is_empty):
            self.sessions.unload_queued()
        if self.places.after_pass:
            for rule_after in self.places.after_pass[:]:
                rule_after(batch)
        return batch

    def _preempt_request(
        self, preempt: Callable[..., Result], request: Request, *args: Any, **kwargs: Any
    ) -> Result:
        if self.rules["scheduler.unwritten-blocks"]:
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

    def _handle_invalid_blocks(
        self, handle: Callable[[set[int]], set[str]], invalid_block_ids: set[int]
    ) -> set[str]:
        loads = self.failed_loads
        damaged = loads.on_failed_blocks(handle, invalid_block_ids) if loads else handle(invalid_block_ids)
        if self.prefills:
            self.prefills.check_moved_back(damaged)
        return damaged

    def _update_from_output(
        self,
        update: Callable[[SchedulerOutput, ModelRunnerOutput], OutputsByClient],
        scheduler_output: SchedulerOutput,
        model_runner_output: ModelRunnerOutput,
    ) -> OutputsByClient:
        batch, output = scheduler_output, model_runner_output
        if self.places.before_output:
            for rule in self.places.before_output[:]:
                output = rule(batch, output)
        fates = self.stale.just_landed = self.flight.land(batch)
        if self.failed_loads:
            self.failed_loads.landing = batch
        if self.turn_ends:
            self.turn_ends.landing = output
        if self.ownership and self.ownership.holds.by_request:
            self.ownership.end_extractions(output)
        if self.logprobs and self.logprobs.undelivered:
            self.logprobs.add_undelivered(output)

        if fates:
            with self.stale.keeping(batch, output):
                results = update(self.stale.without_dropped(batch), output)
        else:
            results = update(batch, output)

        if self.failed_loads:
            # Freed a step later, a batch would no longer be in the CPU's cache.
            del self.failed_loads.landing
        if self.turn_ends:
            del self.turn_ends.landing
        if self.errors.pending or self.errors.undelivered:
            self.errors.end_pending()
            results = self.errors.deliver(results)
        if self.logprobs:
            self.logprobs.hold_back_undelivered(output, results, fates)
        if self.progress and self.progress.one_at_a_time:
            self.progress.note_outputs(results)
        if self.ownership and self.ownership.holds.by_request:
            if self.ownership.holds.deadlines:
                self.ownership.end_overdue_holds()
            if not batch.total_num_scheduled_tokens:
                self.ownership.rest_while_polling(is_ours=self.rules[POLLING])
        if self.frees and self.frees.pending:
            self.frees.release_landed()
        if self.held:
            self.held.after_step()
        if self.places.after_output:
            for rule_after in self.places.after_output[:]:
                rule_after(batch, output, results)
        return results


def _attach(scheduler: Scheduler) -> None:
    state_of(scheduler, Adapter)


def step_rows(*patches: Patch | str, when: Sign = ALWAYS) -> tuple[Row, ...]:
    """The rows that make a scheduler call the rules in its `Places`."""
    return (SCHEDULER.built(_attach, *patches, when=when),)


ROWS = ()
