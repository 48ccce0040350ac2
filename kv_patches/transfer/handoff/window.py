"""Hands off the whole sliding window of a prompt's last token.

Symptom: with a sliding-window model, a few prompt lengths in each block get another first token than a
single server gives, and so another answer.

Cause: the decode server computes the prompt's last token again. But both servers keep only the window of
the token after it, or on 0.18 and 0.19 of the one after that. Where the windows begin in different blocks,
attention reads the null block.

Rule: when the prefill server hands a prompt off, and when the decode server allocates for all of it, the
window is that of its last token. NIXL and vLLM's Mooncake pair blocks from the end, so a stock peer fits.
"""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.runtime import VLLM, Hook, Patch, Side, connectors, members, own_class, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer.handoff.check import HAND_OFF
from kv_patches.transfer.handoff.gate import Finish, Match
from kv_patches.transfer.handoff.prompts import HandedRequest

_CONNECTORS = ("NixlConnector", "MooncakeConnector")
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"


class _WindowedScheduler(Protocol):
    connector: object
    kv_cache_manager: Any


class _LastWindow:
    def __init__(self, scheduler: _WindowedScheduler, windows: list[object]) -> None:
        self._cache, self._windows = scheduler.kv_cache_manager, windows
        self._next_allocation = contextlib.ExitStack()
        wrap(scheduler, "_connector_finished", self._hand_off)
        wrap(scheduler.connector, "get_num_new_matched_tokens", self._match)

    def _of_last_token(self, request: HandedRequest) -> contextlib.ExitStack:
        def skipped(inner: Callable[[int], int], num_computed_tokens: int) -> int:
            return inner(min(num_computed_tokens, request.num_prompt_tokens - 1))

        stack = contextlib.ExitStack()
        for manager in self._windows:
            stack.enter_context(wrap(manager, "get_num_skipped_tokens", skipped))
        return stack

    def _hand_off(self, inner: Callable[[HandedRequest], Finish], request: HandedRequest) -> Finish:
        params = request.kv_transfer_params
        if not (isinstance(params, dict) and params.get(HAND_OFF)):
            return inner(request)
        with self._of_last_token(request):
            return inner(request)

    def _match(
        self, inner: Callable[[HandedRequest, int], Match], request: HandedRequest, num_computed_tokens: int
    ) -> Match:
        """Widens the window for the allocation that follows, if this load brings the whole prompt."""
        tokens, is_async = inner(request, num_computed_tokens)
        self._next_allocation.close()
        if (
            request.kv_transfer_params
            and tokens
            and num_computed_tokens + tokens == request.num_prompt_tokens
        ):
            loading = request

            def allocate(inner: Callable[[HandedRequest], object], request: HandedRequest) -> object:
                with self._next_allocation, contextlib.ExitStack() as stack:
                    if request is loading:
                        stack.enter_context(self._of_last_token(request))
                    return inner(request)

            self._next_allocation.enter_context(wrap(self._cache, "allocate_slots", allocate))
        return tokens, is_async


def _on_init(inner: Callable[[], None], scheduler: _WindowedScheduler) -> None:
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    inner()
    known = [
        connectors.owning(type(each).__module__) for each in releases.leaf_connectors(scheduler.connector)
    ]
    if any(each and each.name in _CONNECTORS for each in known):
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        if windows := [each for each in managers if isinstance(each, SlidingWindowManager)]:
            _LastWindow(scheduler, windows)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _on_init)


_SEAMS = (
    *members("Scheduler", "__init__(...)", "_connector_finished(request)", "connector", "kv_cache_manager"),
    *members(releases.MANAGER, "allocate_slots(request, ...)", "coordinator"),
    f"{releases.CONNECTOR}.get_num_new_matched_tokens(request, num_computed_tokens)",
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.single_type_managers",
    f"{_MANAGERS}:SlidingWindowManager.get_num_skipped_tokens(num_computed_tokens)",
    *releases.CHILDREN_SEAMS,
)

PATCH = Patch(
    name="worker.window-hand-off",
    symptom="With a sliding-window model, some prompt lengths get another answer than a single server gives",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(Hook(releases.MODULE, _apply, _SEAMS),),
    connector=_CONNECTORS[0],
    other_connectors=_CONNECTORS[1:],
    side=Side.BOTH,
)
