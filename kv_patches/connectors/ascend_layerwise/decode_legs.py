"""What a decode scheduler adds to its call to the proxy, and tells its workers of that call.

1. Each load gets a name of its own, which the prefill server adds to its signals. A signal otherwise has only
   the part of the id that both servers share, so that of an aborted leg would complete the proxy's retry.
2. It asks for `heartbeats`, and the workers learn whether the call is still open.
3. The first of `n` samples asks by its body's id, the only one that the proxy knows, and the others get a
   copy of its KV. The prefill server has `n` samples too. Each writes that KV and signals under its own id.
4. A load that the proxy has not passed on fails at once. That is so if no try has reached the proxy, or if it
   does not know the request, as after the client has left.
"""

import uuid
from collections import deque
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any

from kv_patches.connectors.ascend_layerwise import grants, heartbeats
from kv_patches.connectors.ascend_layerwise.protocols import LayerwiseHalf, LayerwiseStep
from kv_patches.engine import added_fields
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner, state_of, wrap
from kv_patches.transfer.handoff import check
from kv_patches.transfer.handoff.fields import Params

FIRST = "0_"
"""A sample's id is its body's, behind its index and an underscore."""
OPEN, ENDED, UNSENT = "open", "ended", "unsent"


def for_prefill(request: object) -> Params:
    """For `state_of`: what the gate adds to the request's call."""
    return {}


class DecodeLegs:
    def __init__(self, half: LayerwiseHalf, *_: object) -> None:
        self._half = half
        self._start = uuid.uuid4().hex[: grants.START_DIGITS]
        self._new_loads: dict[str, tuple[str, int]] = {}
        """The name of each, and its number of samples."""
        self._calls: deque[tuple[str, str]] = deque()
        """What has become of each call since the last step."""
        self._is_unsent: dict[str | None, bool] = {}
        """By the name of a load whose call is open: whether each try so far has shown that."""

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
                name = message[added_fields.LOAD_NAME] = self._start + uuid.uuid4().hex
                self._new_loads[request_id] = name, samples
            message[added_fields.HEARTBEAT] = heartbeats.timeout() / 4
            call = inner(post, message=message)
            if not call.done():
                self._calls.append((request_id, OPEN))
            call.add_done_callback(lambda _: self._end_call(request_id, message.get(added_fields.LOAD_NAME)))
            return call

        with wrap(self._half.executor, "submit", submit):
            return inner(request, blocks, num_external_tokens)

    def post(self, inner: Inner[Any], url: str, json: Params) -> object:
        import httpx

        name, is_unsent = json.get(added_fields.LOAD_NAME), False
        try:
            response = inner(url, json=json)
            is_unsent = response.status_code == HTTPStatus.NOT_FOUND
            return response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol, httpx.InvalidURL):
            is_unsent = True
            raise
        finally:
            self._is_unsent[name] = is_unsent and self._is_unsent.get(name, True)

    def _end_call(self, request_id: str, name: str | None) -> None:
        self._calls.append((request_id, UNSENT if self._is_unsent.pop(name, False) else ENDED))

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


def of_client(client: object, half: LayerwiseHalf) -> DecodeLegs:
    return state_of(half, DecodeLegs)
