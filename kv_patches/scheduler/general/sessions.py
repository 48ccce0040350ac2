"""Rules for streaming-input sessions. Each class opens with its fault."""

from weakref import WeakSet

from kv_patches.engine import traits
from kv_patches.engine.addresses import BLOCK, MANAGER, REQUEST, RUNNER_OUTPUT, STATUS
from kv_patches.engine.protocols import ModelRunnerOutput, Request, Scheduler
from kv_patches.runtime import VLLM, Inner, Intervention, logger, members
from kv_patches.scheduler import releases, waiting
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.general import stale_output
from kv_patches.scheduler.rules import rule

UNLOADED = Intervention(
    "sessions_unloaded", "Queued sessions that gave up their blocks so that something could run"
)

EVERY_MODEL = "ending the turns of every model"
"""The part of `TurnEnds` that only older releases need. Later ones get only a recurrent state wrong."""

_SEAMS = (*waiting.Unloading.SEAMS, *members(REQUEST, "num_computed_tokens", "resumable"))


class TurnEnds:
    """Symptom: a streaming-input session hangs, loses its context, or gets a token from its last turn.

    Cause: the next turn starts from `num_computed_tokens`. A preemption sets that to zero, so a stale
    token that ends the turn wipes the context. And a turn that ends on a stop token leaves a step in
    flight, which that count includes and whose token arrives in the next turn.

    Rule: a session's output in flight is dropped when it is preempted, and when its turn ends. If the
    cache cannot go back to the end of the turn, the next turn computes its context again.
    """

    SEAMS = (
        *stale_output.DROPPING_SEAMS,
        *_SEAMS,
        *releases.WINDOW_SEAMS,
        *members(RUNNER_OUTPUT, "req_ids", "sampled_token_ids"),
        f"{MANAGER}.get_blocks(request_id)",
        f"{BLOCK}.is_null",
        "vllm.config.model:ModelConfig.is_hybrid",
    )

    def __init__(
        self, scheduler: Scheduler, stale: stale_output.StaleOutputs, unloading: waiting.Unloading
    ) -> None:
        self._scheduler, self._stale, self._unloading = scheduler, stale, unloading
        self.landing: ModelRunnerOutput
        """The output that the scheduler is taking in."""
        self._past_their_turn: WeakSet[Request] = WeakSet()

    def handle_stop(self, handle: Inner[bool], request: Request) -> bool:
        if request.resumable and request.num_output_tokens:
            if self._cache_is_past_the_turn(request):
                self._past_their_turn.add(request)
            # Every token of the turn has been computed, but for the one that ended it.
            request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)
            self._stale.decide(request, stale_output.Cause.END_OF_TURN)
        return handle(request)

    def _cache_is_past_the_turn(self, request: Request) -> bool:
        """Whether the request's recurrent state or window has gone past the end of its turn, for good."""
        scheduler = self._scheduler
        if scheduler.vllm_config.model_config.is_hybrid:
            sampled = dict(zip(self.landing.req_ids, self.landing.sampled_token_ids or (), strict=False))
            accepted_a_draft = len(sampled.get(request.request_id, ())) > 1
            return accepted_a_draft or request.num_computed_tokens >= request.num_tokens
        tables = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return any(
            block.is_null
            for at, group in releases.window_groups(scheduler).items()
            for block in tables[at][
                group.get_num_skipped_tokens(request.num_tokens - 1) // group.block_size :
            ]
        )

    def start_turn(self, session: Request) -> None:
        if session in self._past_their_turn and _can_compute_again(self._scheduler):
            self._past_their_turn.remove(session)
            self._unloading.take_blocks(session)


class QueuedSessions:
    """Symptom: a server with streaming-input sessions stops for good, with nothing running.

    Cause: between turns a session holds its blocks, and only running requests can be preempted. Its
    next turn then waits in the queue behind, or beside, a request that needs those blocks.

    Rule: when a pass leaves nothing running, and no step, transfer or pause is left whose end could change
    that, the youngest queued session gives up its blocks. It computes its context again in its turn. No
    release does that to a connector, so it is only for those in `engine/proved.py`.
    """

    SEAMS = (*_SEAMS, *waiting.HOLDING_SEAMS, "has_unfinished_requests()", f"{STATUS}.WAITING")

    def __init__(self, scheduler: Scheduler, flight: Flight, unloading: waiting.Unloading) -> None:
        self._scheduler, self._flight, self._unloading = scheduler, flight, unloading
        self._has_sessions = False

    def start_turn(self) -> None:
        self._has_sessions = _can_compute_again(self._scheduler)

    def unload_queued(self) -> None:
        scheduler = self._scheduler
        # A paused scheduler counts no queued request, except where the pause itself waits for these.
        if not self._has_sessions or self._flight.steps or not scheduler.has_unfinished_requests():
            return
        for session in reversed(scheduler.requests.values()):
            if session.resumable and session.status.name == "WAITING" and session.num_computed_tokens:
                if not waiting.transfer_holds_blocks(scheduler):
                    UNLOADED.record("session %r gave up its blocks", session.request_id)
                    self._unloading.take_blocks(session)
                return


def _can_compute_again(scheduler: Scheduler) -> bool:
    """Whether a session's context can be computed again. A stage that is fed in chunks has lost it."""
    return not (releases.is_fed_in_chunks(scheduler) or traits.remembers_blocks(scheduler.connector))


def can_unload(connector: object | None) -> bool:
    if traits.remembers_blocks(connector):
        logger.warning(
            "kv-patches: scheduler.queued-session stands aside: this connector would go on saving a "
            "session from the blocks that it gave up"
        )
        return False
    return True


STREAMING_INPUT_PATCH = rule(
    name="scheduler.streaming-input",
    symptom="A streaming-input session hangs or loses its context after a preemption or a stop token",
    upstream=(releases.STALE_OUTPUT_FIX,),
    tested=VLLM.tested(">=0.18"),
    needs=("scheduler.runner-state",),
    brings=stale_output.DROPPING_RULES,
)

QUEUED_SESSION_PATCH = rule(
    name="scheduler.queued-session",
    symptom="A server with streaming-input sessions stops for good, with nothing running",
    upstream=("https://github.com/vllm-project/vllm/pull/28973",),
    tested=VLLM.tested(">=0.18"),
)
