"""Keeps a child of `MultiConnector` from suffering for its siblings, as vLLM 0.26 does.

1. A child that has nothing to load is told of the request's blocks, as it is on its own. Given none, a cache
   takes the blocks of the request's next step for its first, and saves them under the wrong keys.
2. Several children may answer a request with `kv_transfer_params`, of which the engine would die. Their
   answers are merged. One that repeats a field of an earlier child's is left out.
"""

from weakref import WeakSet

from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.gate import Finish, Match


class Allocation:
    """The blocks of the request that the parent is telling its children of."""

    def __init__(self, parent: object) -> None:
        self.blocks: object = None

    def on_alloc(self, inner: Inner[None], request: Request, blocks: object) -> None:
        self.blocks = blocks
        inner(request, blocks)
        self.blocks = None


class Sibling:
    def __init__(self, child: object, parent: object) -> None:
        self._allocation = state_of(parent, Allocation)
        self._offered: WeakSet[Request] = WeakSet()

    def match(self, inner: Inner[Match], request: Request) -> Match:
        offer = inner(request)
        (self._offered.add if offer[0] else self._offered.discard)(request)
        return offer

    def on_alloc(self, inner: Inner[None], request: Request, blocks: object) -> None:
        """A child whose offer was passed over keeps the engine's empty list, or it might load as well."""
        inner(request, blocks if request in self._offered else self._allocation.blocks or blocks)


def _first_answer(request: Request) -> dict[int, Params]:
    """For `state_of`: the answer that the parent returns, under the id of each child that has given it."""
    return {}


def merge_answers(inner: Inner[Finish], child: object, request: Request) -> Finish:
    saves, answer = inner(request)
    if answer is None:
        return saves, None
    given = state_of(request, _first_answer)
    first = next(iter(given.values()), answer)
    # One of a child's two methods may call the other, and a child may be a `MultiConnector` itself.
    if first is answer or id(child) in given:
        given.update(dict.fromkeys([*given, id(child)], answer))
        return saves, answer
    if repeated := ", ".join(sorted(first.keys() & answer.keys())):
        logger.warning(
            "kv-patches: two children of MultiConnector answer request %r with %s",
            request.request_id,
            repeated,
        )
    else:
        first.update(answer)
    return saves, None
