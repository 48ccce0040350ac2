"""Fails on any order of calls to a connector's scheduler half that no stock scheduler makes.

From `Scheduler.schedule`, `finish_requests` and `_handle_invalid_blocks`, in vLLM 0.18 to 0.36:

1. A request is asked for an offer while it has no blocks: when it is new, after a preemption, and after an
   async load of which nothing arrived.
2. If it is then admitted, it is given the tokens that the connector offered last. Later releases decline
   an offer that a local hit within a block covers, and any for a request that `skip_reading_external_kv`.
3. It is admitted with no offer only while it has blocks: after an async load, or for a session's next turn.
4. It is preempted only by the engine's own pass, or by a reset of the prefix cache.
5. It is in a step only between an admission and a preemption, and not during an async load.
6. It finishes once, and that is the last call about it.
"""

import inspect
from enum import Enum, auto
from weakref import WeakKeyDictionary

from kv_patches.engine.addresses import SCHEDULER
from kv_patches.runtime import mentions, wrap
from kv_patches.runtime.build import Build
from kv_patches.verify import Fault

_HITS_END_WITHIN_BLOCKS = mentions(SCHEDULER, "partial_tail").holds(Build.installed())


class State(Enum):
    WITHOUT_BLOCKS = auto()
    LOADING = auto()
    ADMITTED = auto()
    FINISHED = auto()


class CallOrder:
    def __init__(self, scheduler, failed, may_start_again=False, may_decline=False):
        """`failed` gets the request of each load that fails. The options are for a proved connector."""
        self._scheduler, self._failed = scheduler, failed
        self._may_start_again, self._may_decline = may_start_again or may_decline, may_decline
        self._states, self._offers = WeakKeyDictionary(), WeakKeyDictionary()
        self._least_offer = scheduler.block_size if _HITS_END_WITHIN_BLOCKS else 0
        connector = scheduler.connector
        wrap(connector, "get_num_new_matched_tokens", self._offer)
        wrap(connector, "update_state_after_alloc", self._admit)
        wrap(connector, "build_connector_meta", self._build)
        wrap(connector, finishing_method(connector), self._finish)
        wrap(scheduler, "_preempt_request", self._preempt)

    def _state(self, request):
        state = self._states.get(request, State.WITHOUT_BLOCKS)
        _expect(state is not State.FINISHED, request, "was named after it had finished")
        return state

    def _offer(self, match, request):
        state = self._state(request)
        has_failed = state is State.LOADING and request in self._failed
        is_free = state is State.WITHOUT_BLOCKS or has_failed
        _expect(is_free or self._may_start_again, request, "was asked for an offer while it had its KV")
        self._states[request] = State.WITHOUT_BLOCKS
        self._offers[request] = offer = match(request)
        return offer

    def _admit(self, admit, request, blocks, num_external_tokens):
        is_async = False
        if self._state(request) is State.WITHOUT_BLOCKS:
            _expect(request in self._offers, request, "was admitted with no offer")
            offered, is_async = self._offers.pop(request)
            engine_declines = offered < self._least_offer or getattr(
                request, "skip_reading_external_kv", False
            )
            is_declined = not num_external_tokens and (self._may_decline or engine_declines)
            given = f"was given {num_external_tokens} of the {offered} tokens on offer"
            _expect(num_external_tokens == offered or is_declined, request, given)
        else:
            _expect(not num_external_tokens, request, "was given a load with no offer")
        self._states[request] = State.LOADING if is_async and num_external_tokens else State.ADMITTED
        return admit(request, blocks, num_external_tokens)

    def _preempt(self, preempt, request):
        _expect(_is_called_by_the_engine() or self._may_start_again, request, "was made to start again")
        self._states[request] = State.WITHOUT_BLOCKS
        return preempt(request)

    def _build(self, build, scheduler_output):
        for request in map(self._scheduler.requests.get, scheduler_output.num_scheduled_tokens):
            _expect(self._state(request) is State.ADMITTED, request, "was in a step, and not admitted")
        return build(scheduler_output)

    def _finish(self, finish, request):
        self._state(request)
        self._states[request] = State.FINISHED
        return finish(request)


def finishing_method(connector):
    """The one that the scheduler calls."""
    has_groups = any(cls.__name__ == "SupportsHMA" for cls in type(connector).__mro__)
    return "request_finished_all_groups" if has_groups else "request_finished"


def _is_called_by_the_engine():
    frame = inspect.currentframe()
    while (frame := frame.f_back) and not frame.f_globals["__name__"].startswith("vllm"):
        if frame.f_globals["__name__"].startswith("kv_patches.scheduler"):
            return False
    return True


def _expect(is_right, request, complaint):
    if not is_right:
        raise Fault(f"no stock release makes this call: request {request.request_id} {complaint}")
