"""Connects the rules to one scheduler. `ROWS`, at the end, has every method that is wrapped.

`Adapter.schedule` and `Adapter.update_from_output` are the two halves of a step, and call the rules in order.
A rule that is off, or whose fault this server cannot have, is None. A method that no rule needs is
not wrapped.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from kv_patches.engine import proved, targets, traits
from kv_patches.engine.addresses import CONNECTOR, MULTI_CONNECTOR, OUTPUT
from kv_patches.engine.children import CHILDREN_SEAMS
from kv_patches.engine.protocols import (
    ModelRunnerOutput,
    OutputsByClient,
    Request,
    Result,
    Scheduler,
    SchedulerOutput,
)
from kv_patches.engine.targets import BLOCK_POOL, CACHE_MANAGER, SCHEDULER, V1_RUNNER
from kv_patches.ranks.adapter import drafter_rows, nan_count_rows, preemption_order_rows
from kv_patches.ranks.nan_counts import are_counted
from kv_patches.runtime import Inner, Patch, Row, Sign, Target, activity, state_of, wrap
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler import (
    block_ownership,
    deferred_frees,
    error_messages,
    failed_loads,
    held_transfers,
    hybrid_hits,
    hybrid_loads,
    kv_delivery,
    load_deadlock,
    local_prefill,
    nan_logits,
    negative_counter,
    releases,
)
from kv_patches.scheduler.block_ownership import POLLING, BlockOwnership
from kv_patches.scheduler.deferred_frees import PRODUCER_RULE, DeferredFrees, Shortage, producer_loads
from kv_patches.scheduler.failed_loads import FailedLoads
from kv_patches.scheduler.flight import Fate, Flight
from kv_patches.scheduler.general import (
    covered_media,
    dropped_samples,
    partial_logprobs,
    progress,
    recurrent_index,
    runner_state,
    session_hashes,
    sessions,
    skipped_adapters,
    stale_output,
    unwritten_blocks,
)
from kv_patches.scheduler.general.stale_output import DROPPING_SEAMS, Cause, PromptLogprobs, StaleOutputs
from kv_patches.scheduler.held_transfers import HeldTransfers
from kv_patches.scheduler.hybrid_loads import HybridLoads
from kv_patches.scheduler.load_deadlock import RESERVING, LoadOrder
from kv_patches.scheduler.places import Places
from kv_patches.scheduler.request_errors import RequestErrors
from kv_patches.scheduler.rules import ENABLED
from kv_patches.scheduler.waiting import Restarts, Unloading, skipping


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
    # Accepted drafts run past a stop token, as a step in flight does.
    runs_past_stops = overlap or config.speculative_config is not None
    can_have_fault: dict[str, Callable[[], bool]] = {
        "scheduler.stale-output": lambda: overlap,
        "scheduler.kv-delivery": lambda: overlap and (transfers or releases.is_omni_stage(scheduler)),
        "scheduler.ascend-stale-output": lambda: overlap,
        "scheduler.reused-id": lambda: overlap or releases.is_omni_stage(scheduler),
        "scheduler.prompt-logprobs": lambda: overlap,
        "scheduler.kv-both-livelock": lambda: overlap or transfers,
        "scheduler.parked-request": lambda: overlap,
        "scheduler.streaming-input": lambda: (
            runs_past_stops and (sessions.EVERY_MODEL in ENABLED or config.model_config.is_hybrid)
        ),
        sessions.EVERY_MODEL: lambda: runs_past_stops,
        "scheduler.queued-session": lambda: (
            sessions.can_unload(connector) and proved.may_start_again(scheduler)
        ),
        "scheduler.unwritten-blocks": lambda: scheduler.policy.name == "PRIORITY",
        "scheduler.runner-state": lambda: is_async_pipeline(scheduler) or has_drafts_in_one_stage(scheduler),
        covered_media.RULE: lambda: covered_media.may_be_computed_later(scheduler),
        "worker.observer": lambda: transfers,
        "worker.block-ownership": lambda: transfers,
        POLLING: lambda: transfers,
        "worker.deferred-free": lambda: on_consumer,
        PRODUCER_RULE: lambda: on_producer and not releases.defers_frees(scheduler),
        "worker.window-deferred-free": lambda: loads_race_steps and bool(releases.window_groups(scheduler)),
        "worker.preemption-storm": lambda: on_consumer,
        "worker.failed-loads": lambda: transfers,
        "worker.nan-logits": lambda: transfers or are_counted(),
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
        self.unloading = unloading = state_of(scheduler, Unloading)
        self.restarts = restarts = Restarts(scheduler, lambda request: stale.decide(request, Cause.RESTART))

        def on(rule: str, make: Callable[..., Result], *args: object) -> Result | None:
            return make(scheduler, *args) if rules[rule] else None

        self.logprobs = on("scheduler.prompt-logprobs", PromptLogprobs)
        self.progress = on("scheduler.kv-both-livelock", progress.Progress, flight)
        self.parking = on("scheduler.parked-request", progress.Parking, flight)
        self.turn_ends = on("scheduler.streaming-input", sessions.TurnEnds, stale, unloading)
        self.sessions = on("scheduler.queued-session", sessions.QueuedSessions, flight, unloading)
        self.ownership = on("worker.block-ownership", BlockOwnership)
        self.held = on("worker.observer", HeldTransfers, self.ownership and self.ownership.holds)
        self.failed_loads = on("worker.failed-loads", FailedLoads, flight, stale, unloading, restarts)
        self.nans = on("worker.nan-logits", nan_logits.NanLogits, flight)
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
        self.keeps_output, self.sends_media = rules["scheduler.stale-output"], rules[covered_media.RULE]
        follows_steps = self.overlap and any(rules[r] for r in rules if r != "scheduler.unwritten-blocks")
        self.takes_part_in_steps = follows_steps or scheduler.connector is not None or bool(self.nans)

    def schedule(self, schedule: Inner[SchedulerOutput], *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.places.before_pass:
            for rule in self.places.before_pass[:]:
                rule()
        if self.errors.pending:  # A session can fail as its next input arrives, and must then be in no step.
            self.errors.end_pending()
        pacing, restarts = self.progress, self.restarts
        loads = self.load_order if self.load_order and self.load_order.has_work() else None
        shortage = self.shortage if self.shortage and self.shortage.is_possible() else None
        prefills = self.prefills if self.prefills and self.prefills.has_work() else None
        skipped = shortage.finishing() if shortage else []
        if self.sat_out and self.sat_out.awaiting_tokens:
            skipped += self.sat_out.still_awaiting_tokens()
        is_paced = pacing and pacing.one_at_a_time
        is_empty = bool(is_paced and self.flight.steps)
        if pacing:
            # A cache reset can preempt everything too, but outside a pass, and only once.
            pacing.emptied = False

        starts_again = restarts.pending or self.unloading.without_load
        awaits_output = self.flight.stale and self.keeps_output
        if is_paced or loads or shortage or prefills or skipped or starts_again or awaits_output:
            manager = self.scheduler.kv_cache_manager
            with ExitStack() as for_this_pass:
                if restarts.pending:
                    for_this_pass.enter_context(restarts.around_pass())
                    if pacing:
                        pacing.emptied = False  # So can a restart.
                if self.unloading.without_load:
                    for_this_pass.enter_context(self.unloading.declining_loads())
                if awaits_output:
                    for_this_pass.enter_context(self.stale.holding_back())
                if loads:
                    for_this_pass.enter_context(loads.serving_loaded_first())
                if shortage:
                    for_this_pass.enter_context(wrap(manager, "allocate_slots", shortage.allocate_slots))
                if prefills:  # Outside the two above, so that they take no refusal for a lack of room.
                    for_this_pass.enter_context(wrap(manager, "allocate_slots", prefills.allocate_slots))
                if pacing and is_paced and self.scheduler.connector is not None:
                    for_this_pass.enter_context(pacing.one_request())
                if skipped:
                    for_this_pass.enter_context(skipping(skipped))
                    for_this_pass.enter_context(skipped_adapters.keeping_their_places(self.scheduler))
                if pacing and is_empty:
                    for_this_pass.enter_context(pacing.empty_step())
                batch = schedule(*args, **kwargs)
                restarts.announce(batch)
        else:
            batch = schedule(*args, **kwargs)

        if pacing and pacing.emptied:
            pacing.stop_overlapping()
        if self.sat_out:
            if self.resumes_as_new and batch.scheduled_cached_reqs.resumed_req_ids:
                self.sat_out.after_resuming(batch)
                runner_state.resume_as_new(self.scheduler, batch)
            self.sat_out.after_pass(batch)
        if self.sends_media:
            covered_media.send_all(self.scheduler, batch)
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

    def preempt_request(self, preempt: Inner[Result], request: Request, *args: Any, **kwargs: Any) -> Result:
        if self.rules["scheduler.unwritten-blocks"]:
            unwritten_blocks.evict_unwritten_blocks(self.scheduler, request)
        result = preempt(request, *args, **kwargs)
        # vLLM's own fix, and vllm-ascend's backport of it, say in this argument what they want.
        engine_drops = kwargs.get("drop_stale_output")
        fate = self.stale.decide(request, Cause.PREEMPTION, engine_drops)
        if self.parking:
            self.parking.preempted.add(request)
        if self.progress:
            self.progress.note_preemption(request, dropped=fate is Fate.DROP or bool(engine_drops))
        return result

    def start_turn(self, update: Inner[Result], session: Request) -> Result:
        result = update(session)
        if self.turn_ends:
            self.turn_ends.start_turn(session)
        if self.sessions:
            self.sessions.start_turn()
        return result

    def handle_invalid_blocks(self, handle: Inner[set[str]], invalid_block_ids: set[int]) -> set[str]:
        loads = self.failed_loads
        damaged = loads.on_failed_blocks(handle, invalid_block_ids) if loads else handle(invalid_block_ids)
        if self.prefills:
            self.prefills.check_moved_back(damaged)
        return damaged

    def update_from_output(
        self,
        update: Inner[OutputsByClient],
        scheduler_output: SchedulerOutput,
        model_runner_output: ModelRunnerOutput,
    ) -> OutputsByClient:
        batch, output = scheduler_output, model_runner_output
        if self.places.before_output:
            for rule in self.places.before_output[:]:
                output = rule(batch, output)
        fates = self.stale.just_landed = self.flight.land(batch)
        if self.nans and output.num_nans_in_logits and any(output.num_nans_in_logits.values()):
            self.nans.contain(batch, output, fates)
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
            if not batch.total_num_scheduled_tokens and self.rules[POLLING]:
                self.ownership.rest_while_polling()
        if self.frees and self.frees.pending:
            self.frees.release_landed()
        if self.held:
            self.held.after_step(output)
        if self.places.after_output:
            for rule_after in self.places.after_output[:]:
                rule_after(batch, output, results)
        return results


def _state(pick: Callable[[Adapter], object], *rules: str) -> Callable[..., object]:
    """Makes a row's `rule`, which picks one part of the scheduler's `Adapter`.

    The row is left off a scheduler where that part is None, or where `rules` are given and none of them is
    on.
    """

    def state(*objects: Any) -> object:
        adapter = state_of(objects[-1], Adapter)
        return (pick(adapter) or None) if not rules or any(map(adapter.rules.get, rules)) else None

    return state


_PLANS = _state(lambda a: (a.takes_part_in_steps or a.sessions or a.sat_out or a.sends_media) and a)
_TAKES_OUTPUT = _state(lambda a: (a.takes_part_in_steps or a.turn_ends) and a)
_CHECKS_LOADS = _state(lambda a: (a.failed_loads or a.prefills) and a)
_OWNERSHIP = _state(lambda a: a.ownership)
_OBSERVES = _state(lambda a: a.held)
_OWN_HOLDS = _state(lambda a: a.held and a.held.keeps_holds and a.held)
_KEEPING = _state(lambda a: a.stale, "scheduler.stale-output")
_STEP_SEAMS = (
    *("connector", "kv_cache_manager", "requests", "running", "vllm_config"),
    f"{OUTPUT}:SchedulerOutput.num_scheduled_tokens",
    "vllm.config.scheduler:SchedulerConfig.async_scheduling",
    "vllm.config.parallel:ParallelConfig.pipeline_parallel_size",
)
PREEMPTS_WITH_FATE = "_preempt_request(request, timestamp, drop_stale_output)"


def step_rows(*patches: Patch | str, when: Sign = ALWAYS) -> tuple[Row, ...]:
    """The rows for the two halves of a step. They also make a scheduler call the rules in its `Places`."""
    update = "update_from_output(scheduler_output, model_runner_output)"
    return (
        SCHEDULER.each("schedule(...)", Adapter.schedule, *patches, rule=_PLANS, uses=_STEP_SEAMS, when=when),
        SCHEDULER.each(update, Adapter.update_from_output, *patches, rule=_TAKES_OUTPUT, when=when),
    )


def _turns_on(
    rules: Sequence[str], *patches: Patch | str, uses: Sequence[str] = (), when: Sign = ALWAYS
) -> Row:
    def turn_on(scheduler_class: type) -> None:
        ENABLED.update(rules)

    return SCHEDULER.imported(turn_on, *patches, uses=uses, when=when)


def _expected(seams: Mapping[str, Sign], *patches: Patch | str) -> list[Row]:
    """Stops start-up if a build lacks a seam although it has the seam's sign."""
    return [
        SCHEDULER.used(*patches, uses=[seam], when=sign & releases.is_missing(seam))
        for seam, sign in seams.items()
    ]


def rule_rows(patch: Patch, uses: Sequence[str], *in_some_releases: Mapping[str, Sign]) -> tuple[Row, ...]:
    """Turns on a patch's rule, and those that it brings."""
    expected = (row for seams in in_some_releases for row in _expected(seams, patch))
    return _turns_on((patch.name, *patch.brings), patch, uses=uses), *step_rows(patch), *expected


def _failure_rows(*patches: Patch | str) -> tuple[Row, ...]:
    """The rows that handle a failed load, and that tell a client why its request has failed."""
    handle, keep = "_handle_invalid_blocks(invalid_block_ids, ...)", error_messages.keep_reason
    return (
        SCHEDULER.each(handle, Adapter.handle_invalid_blocks, *patches, rule=_CHECKS_LOADS),
        targets.OUTPUT_PROCESSOR.wrap(
            "_finish_request(req_state)", keep, *patches, uses=error_messages.SEAMS
        ),
        *(
            Target(*serving).wrap(
                "_raise_if_error(finish_reason, request_id)", error_messages.give_reason, *patches
            )
            for serving in releases.SERVING_CLASSES.items()
        ),
    )


def local_prefill_rows(*patches: Patch | str) -> tuple[Row, ...]:
    """The rows that fail a request which this server cannot compute, as `local_prefill` describes."""
    turn_on = _turns_on([local_prefill.RULE], *patches, uses=local_prefill.SEAMS)
    return turn_on, *step_rows(*patches), *_expected(releases.PREFILLS, *patches), *_failure_rows(*patches)


_STALE, _DELIVERY = stale_output.PATCH, stale_output.KV_DELIVERY_PATCH
_REUSED, _RUNNER = stale_output.REUSED_ID_PATCH, runner_state.PATCH
_TURNS, _QUEUED = sessions.STREAMING_INPUT_PATCH, sessions.QUEUED_SESSION_PATCH
_HOLDS, _FAILED, _HYBRID = block_ownership.PATCH, failed_loads.PATCH, hybrid_hits.PATCH
_OBSERVER = held_transfers.PATCH
_CONSUMER, _PRODUCER = deferred_frees.PATCH, deferred_frees.PRODUCER_PATCH
_WINDOW, _STORM = deferred_frees.WINDOW_PATCH, deferred_frees.STORM_PATCH
_DECLARING = (_DELIVERY, "scheduler.ascend-stale-output")
_PREEMPTING = (
    _STALE,
    *_DECLARING,
    _TURNS,
    progress.LIVELOCK_PATCH,
    progress.PARKED_REQUEST_PATCH,
    unwritten_blocks.PATCH,
)
_PREEMPTS = _state(lambda a: (a.progress or a.parking or a.rules["scheduler.unwritten-blocks"]) and a)
_START_TURN, _UPDATE_STATES = "_update_request_as_session(session, ...)", "_update_states(scheduler_output)"
_ALLOCATE = (
    "allocate_new_computed_blocks"
    "(request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)"
)
_ZEROES = releases.ZEROES_LOADED_BLOCKS

ROWS = (
    # The rules that `Adapter` calls in each step, with the engine's names that each touches.
    *rule_rows(_STALE, (*DROPPING_SEAMS, *stale_output.KEEPING_SEAMS)),
    *rule_rows(_DELIVERY, DROPPING_SEAMS, releases.NEXT_STAGE),
    *rule_rows(stale_output.PROMPT_LOGPROBS_PATCH, PromptLogprobs.SEAMS, releases.PROMPT_LOGPROBS),
    *rule_rows(_REUSED, (*StaleOutputs.SEAMS, "finished_req_ids_dict"), releases.NEXT_STAGE),
    *rule_rows(progress.LIVELOCK_PATCH, (*progress.Progress.SEAMS, PREEMPTS_WITH_FATE)),
    *rule_rows(progress.PARKED_REQUEST_PATCH, progress.Parking.SEAMS),
    *rule_rows(_TURNS, sessions.TurnEnds.SEAMS, releases.WAITING, releases.CHUNKS, releases.COUNTERS),
    *rule_rows(_QUEUED, sessions.QueuedSessions.SEAMS, releases.WAITING, releases.CHUNKS),
    *rule_rows(unwritten_blocks.PATCH, unwritten_blocks.SEAMS),
    *rule_rows(_RUNNER, runner_state.SEAMS, releases.RUNNERS, releases.COUNTERS),
    *rule_rows(_OBSERVER, HeldTransfers.SEAMS),
    *rule_rows(_HOLDS, BlockOwnership.SEAMS, releases.ABORTED_LOADS, releases.EXTRACTIONS),
    *rule_rows(_CONSUMER, DeferredFrees.SEAMS, releases.CASCADE),
    *rule_rows(_PRODUCER, DeferredFrees.SEAMS, releases.CASCADE, releases.DEFERRING),
    *rule_rows(_WINDOW, (*DeferredFrees.SEAMS, *releases.WINDOW_SEAMS), releases.CASCADE),
    *rule_rows(_STORM, (*DeferredFrees.SEAMS, "defer_block_free", "deferred_frees"), releases.CASCADE),
    *rule_rows(
        _FAILED,
        FailedLoads.SEAMS,
        releases.COUNTERS,
        releases.WAITING,
        releases.RUNNERS,
        releases.CACHED_TOKENS,
        releases.REPLAYS,
    ),
    *rule_rows(nan_logits.PATCH, nan_logits.NanLogits.SEAMS),
    *rule_rows(load_deadlock.PATCH, LoadOrder.SEAMS, releases.WAITING),
    _turns_on([sessions.EVERY_MODEL], _TURNS, when=~releases.ENDS_TURNS),
    _turns_on([RESERVING], load_deadlock.PATCH, when=releases.COPIES_RESERVE_NOTHING),
    _turns_on([POLLING], _HOLDS, uses=block_ownership.POLLING_SEAMS, when=releases.SLEEPS_ON_HOLDS),
    _turns_on(
        [covered_media.RULE],
        _RUNNER,
        uses=["vllm.config.model:ModelConfig.is_multimodal_model"],
        when=releases.STRIPS_COVERED_MEDIA,
    ),
    # The scheduler: output in flight, and sessions.
    SCHEDULER.each("_preempt_request(request, ...)", Adapter.preempt_request, *_PREEMPTING, rule=_PREEMPTS),
    SCHEDULER.each(
        "reset_prefix_cache(reset_running_requests, ...)",
        StaleOutputs.reset_prefix_cache,
        _STALE,
        rule=_KEEPING,
    ),
    SCHEDULER.each(
        "update_draft_token_ids(draft_token_ids)", StaleOutputs.take_fresh_drafts, _STALE, rule=_KEEPING
    ),
    SCHEDULER.each(
        "add_request(request)",
        StaleOutputs.add_request,
        _REUSED,
        rule=_state(lambda a: a.stale, _REUSED.name),
    ),
    SCHEDULER.each(
        "_handle_stopped_request(request)",
        sessions.TurnEnds.handle_stop,
        _TURNS,
        rule=_state(lambda a: a.turn_ends),
    ),
    # The first can take a session's blocks, which must come after the second has read its counts.
    SCHEDULER.each(
        _START_TURN,
        Adapter.start_turn,
        _TURNS,
        _QUEUED,
        rule=_state(lambda a: (a.turn_ends or a.sessions) and a),
    ),
    SCHEDULER.each(_START_TURN, session_hashes.start_turn, session_hashes.PATCH, uses=session_hashes.SEAMS),
    # The scheduler: who holds a finished request's blocks, and failed loads.
    SCHEDULER.each(
        "_free_request(request, delay_free_blocks)", HeldTransfers.finish, _OBSERVER, rule=_OWN_HOLDS
    ),
    SCHEDULER.each("_connector_finished(request)", HeldTransfers.ask_connector, _OBSERVER, rule=_OBSERVES),
    SCHEDULER.each("_free_blocks(request)", HeldTransfers.free, _OBSERVER, rule=_OWN_HOLDS),
    SCHEDULER.each(
        "_free_request(request, delay_free_blocks)", BlockOwnership.finish, _HOLDS, rule=_OWNERSHIP
    ),
    SCHEDULER.each("_connector_finished(request)", BlockOwnership.ask_connector, _HOLDS, rule=_OWNERSHIP),
    SCHEDULER.each("_free_blocks(request)", BlockOwnership.free, _HOLDS, rule=_OWNERSHIP),
    SCHEDULER.each(
        "_update_from_kv_xfer_finished(kv_connector_output)",
        BlockOwnership.take_reports,
        _HOLDS,
        rule=_OWNERSHIP,
    ),
    SCHEDULER.each(
        "has_finished_requests()",
        BlockOwnership.needs_a_step,
        _HOLDS,
        rule=_OWNERSHIP,
        when=releases.SLEEPS_ON_HOLDS,
    ),
    *drafter_rows(_HOLDS),
    *_failure_rows(_FAILED, nan_logits.PATCH),
    *nan_count_rows(nan_logits.PATCH),
    SCHEDULER.each(
        "_update_from_kv_xfer_finished(kv_connector_output)",
        FailedLoads.check_windows,
        _FAILED,
        rule=_state(lambda a: a.failed_loads and a.failed_loads.windows and a.failed_loads),
    ),
    SCHEDULER.each(
        "_handle_failed_recving",
        FailedLoads.on_failed_requests,
        _FAILED,
        rule=_state(lambda a: a.failed_loads),
        when=releases.NAMES_FAILED_REQUESTS,
    ),
    # Its cache: deferred frees.
    CACHE_MANAGER.each(
        "reset_prefix_cache()",
        DeferredFrees.reset_prefix_cache,
        _CONSUMER,
        _PRODUCER,
        _WINDOW,
        _STORM,
        rule=_state(lambda a: a.frees),
    ),
    CACHE_MANAGER.each(
        "free(request)",
        DeferredFrees.free_request,
        _CONSUMER,
        _PRODUCER,
        rule=_state(lambda a: a.frees, _CONSUMER.name, _PRODUCER.name),
    ),
    BLOCK_POOL.each(
        "free_blocks(ordered_blocks)",
        DeferredFrees.free_blocks,
        _WINDOW,
        rule=_state(lambda a: a.frees, _WINDOW.name),
    ),
    # A step can now write to the blocks of a request that it preempts, which a connector may be saving.
    *preemption_order_rows(_STORM),
    # Its cache: hybrid models.
    Target(
        "vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator",
        ~releases.TAKES_COMMON_HITS,
        inside=targets.COORDINATOR.inside,
    ).each(
        f"{releases.PER_GROUP}(block_hashes, max_cache_hit_length)",
        hybrid_hits.HybridHits.look_up,
        _HYBRID,
        rule=hybrid_hits.if_needed,
        uses=hybrid_hits.SEAMS,
    ),
    SCHEDULER.used(
        _HYBRID,
        uses=hybrid_loads.SEAMS,
        when=_ZEROES | releases.LOADS_GROUP_BY_GROUP | releases.RUNS_PAST_BLOCK_ENDS,
    ),
    targets.COORDINATOR.each(
        _ALLOCATE, HybridLoads.note_load, _HYBRID, rule=hybrid_loads.with_zeroing, when=_ZEROES
    ),
    targets.COORDINATOR.each(
        _ALLOCATE,
        HybridLoads.take_hits_first,
        _HYBRID,
        rule=hybrid_loads.with_several_groups,
        when=releases.LOADS_GROUP_BY_GROUP,
    ),
    CACHE_MANAGER.each(
        "take_new_block_ids()",
        HybridLoads.zero_no_loaded_block,
        _HYBRID,
        rule=hybrid_loads.with_zeroing,
        when=_ZEROES,
    ),
    SCHEDULER.each(
        "_mamba_block_aligned_split(request, num_new_tokens, num_new_local_computed_tokens, "
        "num_external_computed_tokens, ...)",
        HybridLoads.stop_at_block_ends,
        _HYBRID,
        rule=hybrid_loads.with_aligned_chunks,
        when=releases.RUNS_PAST_BLOCK_ENDS,
    ),
    *step_rows(_HYBRID, when=releases.RUNS_PAST_BLOCK_ENDS),
    # The connectors' `requires_kv_delivery`.
    Target(CONNECTOR).imported(
        kv_delivery.declare, *_DECLARING, uses=("_kv_transfer_config", *traits.SENDER_SEAMS)
    ),
    Target(MULTI_CONNECTOR).imported(kv_delivery.declare, *_DECLARING, uses=CHILDREN_SEAMS),
    *_expected(traits.SENDERS_IN_SOME_RELEASES, *_DECLARING),
    *(
        Target(cache, releases.has_module_of(cache)).imported(kv_delivery.declare, _DELIVERY, uses=[cache])
        for cache in traits.BEST_EFFORT
    ),
    # The V1 runner. vllm-omni's overrides `_update_states` without calling vLLM's, so those rows are `each`.
    V1_RUNNER.used(_RUNNER, uses=runner_state.V1_SEAMS),
    V1_RUNNER.each(
        _UPDATE_STATES,
        dropped_samples.DroppedSamples.update_states,
        _RUNNER,
        rule=dropped_samples.if_needed,
        uses=dropped_samples.SEAMS,
    ),
    V1_RUNNER.each(
        _UPDATE_STATES,
        recurrent_index.forget_new_requests,
        _RUNNER,
        _REUSED,
        _QUEUED,
        uses=["mamba_state_idx"],
    ),
    V1_RUNNER.wrap(
        "_get_prompt_logprobs_dict(...)",
        partial_logprobs.lend_to_the_batch,
        _RUNNER,
        uses=partial_logprobs.SEAMS,
        when=releases.KEEPS_LOGPROBS_IN_BATCH,
    ),
    # The API server's statistics.
    Target(f"{negative_counter.STATS}:PromptTokenStats").wrap(
        "update_from_output(num_cached_tokens, num_external_computed_tokens, prompt_len)",
        negative_counter.count_prompt,
        negative_counter.PATCH,
    ),
)
