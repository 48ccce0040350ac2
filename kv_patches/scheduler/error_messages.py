"""Tells an HTTP client why a patch has failed its request.

The scheduler gives the reason as the output's `stop_reason`. The API server reads only the finish reason,
and would answer "Internal server error".
"""

from collections import deque
from typing import Any, Protocol

from kv_patches.runtime import Inner, members
from kv_patches.scheduler.request_errors import PREFIX

_reasons: deque[tuple[str, str]] = deque(maxlen=1024)
"""By the id that the API server gave the request. One whose client has left is pushed out in time."""


class _EndedState(Protocol):
    external_req_id: str
    queue: Any


def keep_reason(finish: Inner[None], processor: object, req_state: _EndedState) -> None:
    """Keeps a patch's reason from the request's last output, which is in its queue if it has one."""
    from vllm.outputs import RequestOutput

    if isinstance(output := getattr(req_state.queue, "output", None), RequestOutput):
        for choice in output.outputs:
            if choice.finish_reason == "error" and str(choice.stop_reason).startswith(PREFIX):
                _reasons.append((req_state.external_req_id, str(choice.stop_reason)))
    finish(req_state)


def give_reason(check: Inner[None], serving: object, finish_reason: str | None, request_id: str) -> None:
    try:
        check(finish_reason, request_id)
    except Exception as error:
        # The requests for a list of prompts have the call's id and an index.
        if ours := [each for each in _reasons if request_id in (each[0], each[0].rpartition("-")[0])]:
            error.args = (ours[-1][1],)
        for each in ours:
            _reasons.remove(each)
        raise


SEAMS = members("vllm.v1.engine.output_processor:RequestState", "external_req_id", "queue")
SEAMS += ("vllm.v1.engine.output_processor:RequestOutputCollector.output",)
