"""Hands off the whole sliding window of a prompt's last token.

Symptom: with a sliding-window model, a few prompt lengths in each block get another first token than a
single server gives, and so another answer.

Cause: the decode server computes the prompt's last token again. But both servers keep only the window of
the token after it, or on 0.18 and 0.19 of the one after that. Where the windows begin in different blocks,
attention reads the null block. With chunked local attention, that is a whole chunk.

Rule: when the prefill server hands a prompt off, and when the decode server allocates for all of it, the
window is that of its last token. NIXL and vLLM's Mooncake pair blocks from the end, so a stock peer fits.
"""

import contextlib
from typing import Any

from kv_patches.engine import addresses, children
from kv_patches.engine.protocols import Request, SaveAnswer, Scheduler
from kv_patches.runtime import VLLM, Inner, Patch, Side, connectors, members, state_of, wrap
from kv_patches.transfer.handoff.check import HAND_OFF

SEAMS = (
    *members(addresses.MANAGER, "allocate_slots(request, ...)", "coordinator"),
    f"{addresses.COORDINATOR}.single_type_managers",
    f"{addresses.GROUP_MANAGER}.get_num_skipped_tokens(num_computed_tokens)",
    *(
        f"vllm.v1.core.single_type_kv_cache_manager:{kind}Manager"
        for kind in ("SlidingWindow", "ChunkedLocalAttention")
    ),
    *children.CHILDREN_SEAMS,
)


class LastWindow:
    def __init__(self, scheduler: Scheduler, windows: list[Any]) -> None:
        self._cache, self._windows = scheduler.kv_cache_manager, windows
        self._next_allocation = contextlib.ExitStack()

    def _of_last_token(self, request: Request) -> contextlib.ExitStack:
        def skipped(inner: Inner[int], num_computed_tokens: int) -> int:
            return inner(min(num_computed_tokens, request.num_prompt_tokens - 1))

        stack = contextlib.ExitStack()
        for manager in self._windows:
            stack.enter_context(wrap(manager, "get_num_skipped_tokens", skipped))
        return stack

    def hand_off(self, inner: Inner[SaveAnswer], request: Request) -> SaveAnswer:
        params = request.kv_transfer_params
        if not (isinstance(params, dict) and params.get(HAND_OFF)):
            return inner(request)
        with self._of_last_token(request):
            return inner(request)

    def match(self, inner: Inner[tuple[int, bool]], request: Request, num_computed_tokens: int) -> object:
        """Widens the window for the allocation that follows, if this load brings the whole prompt."""
        tokens, is_async = inner(request, num_computed_tokens)
        self._next_allocation.close()
        if (
            request.kv_transfer_params
            and tokens
            and num_computed_tokens + tokens == request.num_prompt_tokens
        ):
            loading = request

            def allocate(inner: Inner[object], request: Request) -> object:
                with self._next_allocation, contextlib.ExitStack() as stack:
                    if request is loading:
                        stack.enter_context(self._of_last_token(request))
                    return inner(request)

            self._next_allocation.enter_context(wrap(self._cache, "allocate_slots", allocate))
        return tokens, is_async


def of_scheduler(scheduler: Scheduler) -> LastWindow | None:
    from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager, SlidingWindowManager

    known = {
        connectors.owning(type(each).__module__) for each in children.leaf_connectors(scheduler.connector)
    }
    if known.isdisjoint(PATCH.known_connectors):
        return None
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    windows = [
        each for each in managers if isinstance(each, SlidingWindowManager | ChunkedLocalAttentionManager)
    ]
    return LastWindow(scheduler, windows) if windows else None


def of_connector(connector: object, scheduler: Scheduler) -> LastWindow | None:
    return state_of(scheduler, of_scheduler)


PATCH = Patch(
    name="worker.window-hand-off",
    symptom="With a sliding-window model, some prompt lengths get another answer than a single server gives",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    connector="NixlConnector",
    other_connectors=(
        "MooncakeConnector",
        "MooncakeConnectorV1",
        "MooncakeHybridConnector",
        "MooncakeLayerwiseConnector",
        "MooncakePullConnector",
    ),
    side=Side.BOTH,
)
