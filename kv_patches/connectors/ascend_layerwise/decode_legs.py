"""What a decode scheduler adds to its call to the proxy, and tells its workers of that call.

1. Each load gets a name of its own, which the prefill server adds to its signals. A signal otherwise has only
   the part of the id that both servers share, so that of an aborted leg would complete the proxy's retry.
2. Under the policy `fail` it asks for `heartbeats`, and the workers learn whether the call is still open.
3. The first of `n` samples asks by its body's id, the only one that the proxy knows, and the others get a
   copy of its KV. The prefill server has `n` samples too. Each writes that KV and signals under its own id.
"""

import uuid
from collections import deque
from concurrent.futures import Future

from kv_patches.connectors.ascend_layerwise import heartbeats
from kv_patches.connectors.ascend_layerwise.protocols import LayerwiseHalf, LayerwiseStep
from kv_patches.engine import added_fields
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner, state_of, wrap
from kv_patches.transfer.handoff import check
from kv_patches.transfer.handoff.fields import Params

FIRST = "0_"
"""A sample's id is its body's, behind its index and an underscore."""


def for_prefill(request: object) -> Params:
    """For `state_of`: what the gate adds to the request's call."""
    return {}


class DecodeLegs:
    def __init__(self, half: LayerwiseHalf, scheduler: object) -> None:
        self._half = half
        self._can_fail = half.vllm_config.kv_transfer_config.kv_load_failure_policy == "fail"
        self._new_loads: dict[str, tuple[str, int]] = {}
        """The name of each, and its number of samples."""
        self._calls: deque[tuple[str, bool]] = deque()
        """Each request whose call has opened (True) or ended since the last step."""

    def admit(self, inner: Inner[None], request: Request, blocks: object, num_external_tokens: int) -> None:
        request_id, given = request.request_id, request.kv_transfer_params
        if not given:
            return inner(request, blocks, num_external_tokens)

        def submit(inner: Inner[Future[None]], post: object, *, message: Params) -> object:
            message = message | state_of(request, for_prefill)
            samples = check.readers(given) if request_id.startswith(FIRST) else 1
            if samples > 1:
                message["request_id"] = message["request_id"].removeprefix(FIRST)
            if num_external_tokens:
                name = message[added_fields.LOAD_NAME] = uuid.uuid4().hex
                self._new_loads[request_id] = name, samples
            if self._can_fail:
                message[added_fields.HEARTBEAT] = heartbeats.timeout() / 4
            call = inner(post, message=message)
            if self._can_fail and not call.done():
                self._calls.append((request_id, True))
                call.add_done_callback(lambda _: self._calls.append((request_id, False)))
            return call

        with wrap(self._half.executor, "submit", submit):
            return inner(request, blocks, num_external_tokens)

    def build(self, inner: Inner[LayerwiseStep]) -> LayerwiseStep:
        step = inner()
        while self._new_loads:
            request_id, (name, samples) = self._new_loads.popitem()
            if load := step.requests.get(request_id):
                setattr(load, added_fields.LOAD_NAME, name)
                setattr(load, added_fields.WRITERS, samples)
        if self._calls:
            setattr(step, added_fields.PROXY_CALLS, [self._calls.popleft() for _ in range(len(self._calls))])
        return step
