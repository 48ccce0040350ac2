"""Tells an HTTP client why a patch has failed its request.

The scheduler gives the reason as the output's `stop_reason`. The API server reads only the finish reason,
and would answer "Internal server error".
"""

import functools
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.runtime import Hook, defines, members, own_class, wrap
from kv_patches.scheduler.request_errors import PREFIX

_reasons: deque[tuple[str, str]] = deque(maxlen=1024)
"""By the id that the API server gave the request. One whose client has left is pushed out in time."""


class _EndedState(Protocol):
    external_req_id: str
    queue: Any


def _keep_reason(finish: Callable[[_EndedState], None], processor: object, req_state: _EndedState) -> None:
    """Keeps a patch's reason from the request's last output, which is in its queue if it has one."""
    from vllm.outputs import RequestOutput

    if isinstance(output := getattr(req_state.queue, "output", None), RequestOutput):
        for choice in output.outputs:
            if choice.finish_reason == "error" and str(choice.stop_reason).startswith(PREFIX):
                _reasons.append((req_state.external_req_id, str(choice.stop_reason)))
    finish(req_state)


def _give_reason(
    check: Callable[[str | None, str], None], serving: object, finish_reason: str | None, request_id: str
) -> None:
    try:
        check(finish_reason, request_id)
    except Exception as error:
        # The requests for a list of prompts have the call's id and an index.
        if ours := [each for each in _reasons if request_id in (each[0], each[0].rpartition("-")[0])]:
            error.args = (ours[-1][1],)
        for each in ours:
            _reasons.remove(each)
        raise


@functools.cache
def _patch_outputs(module: ModuleType) -> None:
    wrap(own_class(module, "OutputProcessor"), "_finish_request", _keep_reason)


def _serving(module_name: str, name: str) -> Hook:
    """A build that has moved the method only loses the message, which is no reason to refuse it."""

    @functools.cache
    def apply(module: ModuleType) -> None:
        wrap(own_class(module, name), "_raise_if_error", _give_reason)

    seam = f"{name}._raise_if_error"
    return Hook(module_name, apply, (f"{seam}(finish_reason, request_id)",), defines(f"{module_name}:{seam}"))


HOOKS = (
    Hook(
        "vllm.v1.engine.output_processor",
        _patch_outputs,
        (
            "OutputProcessor._finish_request(req_state)",
            "RequestOutputCollector.output",
            *members("RequestState", "external_req_id", "queue"),
        ),
    ),
    _serving("vllm.entrypoints.openai.engine.serving", "OpenAIServing"),
    _serving("vllm.entrypoints.generate.base.serving", "GenerateBaseServing"),
)
