"""Symptom: a server with streaming-input sessions stops for good, with nothing running.

Cause: between turns a session holds its blocks, and only running requests can be preempted. Its
next turn then waits in the queue behind, or beside, a request that needs those blocks.

Rule: when a pass leaves nothing running, queued sessions give up their blocks, and compute their
context again in their turn.
"""

from typing import Any
from weakref import WeakSet

from kv_patches.runtime import VLLM, Intervention, Patch
from kv_patches.scheduler.attach import REQUEST, attach, on_every_scheduler, wrap
from kv_patches.scheduler.tracker import Tracker

UNLOADED = Intervention(
    "sessions_unloaded", "Queued sessions that gave up their blocks so that something could run"
)


class QueuedSessions:
    SEAMS = (
        *Tracker.SEAMS,
        "Scheduler._update_request_as_session(session, ...)",
        "Scheduler.running",
        "vllm.v1.core.kv_cache_manager:KVCacheManager.free(request)",
        f"{REQUEST}.num_computed_tokens",
    )

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._flight = attach(scheduler, Tracker).flight
        self._sessions: WeakSet[Any] = WeakSet()
        self._watching = False
        wrap(scheduler, "_update_request_as_session", self._next_turn)

    def _next_turn(self, update: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
        # A vllm-omni stage that is fed in chunks idles between them, and cannot compute them again.
        if not vars(self._scheduler).get("chunk_transfer_adapter"):
            self._sessions.add(session)
            if not self._watching:
                self._watching = True
                wrap(self._scheduler, "schedule", self._schedule)
        return update(session, *args, **kwargs)

    def _schedule(self, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        batch = schedule(*args, **kwargs)
        if not self._scheduler.running:
            for session in self._sessions:
                queued = session.status.name == "WAITING" and session.num_computed_tokens
                if queued and not self._flight.carries(session.request_id):
                    UNLOADED.record("session %r gave up its blocks", session.request_id)
                    self._scheduler.kv_cache_manager.free(session)
                    session.num_computed_tokens = 0
        return batch


PATCH = Patch(
    name="scheduler.queued-session",
    symptom="A server with streaming-input sessions stops for good, with nothing running",
    upstream=("https://github.com/vllm-project/vllm/pull/28973",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(on_every_scheduler(QueuedSessions, *QueuedSessions.SEAMS),),
)
