"""Keeps the engine alive when a pause cannot clear the cache.

Symptom: `/pause?mode=keep` or `/sleep` kills a decode engine that has a load under way.

Cause: a pause that must wait for a step resets the prefix cache from the engine's main loop. A load still
has its blocks, so the reset raises, and nothing there catches it.

Rule, as in vLLM 0.31: the error goes to whoever asked for the pause. The server is paused, its cache is not
cleared, and its requests go on at `/resume`.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kv_patches.runtime import VLLM, Inner, Message, Patch, Target, mentions

CORE = Target("vllm.v1.engine.core:EngineCoreProc")


def _end_pause(end: Callable[[Any], None], pause: Future[object], core: Any) -> None:
    try:
        end(core)
    except Exception as error:
        pause.set_exception(error)


def pause_scheduler(inner: Inner[Future[object] | None], core: Any) -> Future[object] | None:
    callbacks = core._idle_state_callbacks
    before = len(callbacks)
    pause = inner()
    if pause is not None:
        callbacks[before:] = [functools.partial(_end_pause, end, pause) for end in callbacks[before:]]
    return pause


PATCH = Patch(
    name="worker.pause-during-load",
    symptom="A pause or a sleep while KV is being loaded kills the engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.31"),
    not_needed={
        "a pause that fails returns its error": mentions(CORE.seam("pause_scheduler"), "set_exception")
    },
    # The reset has preempted the running requests before it fails, and 0.18 then drops a token of each.
    needs=("scheduler.stale-output",),
    messages=(
        Message(
            "Failed to reset KV cache even when all the running requests are preempted",
            within="engine_idle_callback",
        ),
    ),
    cause="The engine was asked to pause and clear its cache while a load still had blocks",
    active_if=lambda config: True,
)
