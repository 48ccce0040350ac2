"""Keeps apart the legs that a proxy sends more than once under one request id.

A signal names its request by the part of the id that both servers share. So the signal for an aborted decode
leg would complete its retry, and a repeated prefill leg would write blocks that are live by then.

1. The decode server gives each load a name of its own, which the proxy passes on.
2. The prefill server adds that name to its signals, and sends nothing for a leg that it has completed.
3. A stock prefill server signals under the shared id. `loads` then waits for one signal for each attempt.
"""

import uuid
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol

from kv_patches.connectors.ascend_layerwise.signals import CONNECTOR, HALF, MODULE, SEAMS, shared_id
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import members, wrap
from kv_patches.transfer import saves
from kv_patches.transfer.handoff.fields import Params

NAME = "kv_patches_load_name"
"""In the `kv_transfer_params` that the proxy passes on, and on the load in a step's metadata."""
REMEMBERED = 4096
_MARK = " from "


class _Attempt(Protocol):
    request_id: str
    kv_transfer_params: Params | None


def name_of(load: object) -> str | None:
    return getattr(load, NAME, None)


def with_name(sender: str, load: object) -> str:
    """A signal has the name in its sender's address, which a stock decode rank only compares with others."""
    return f"{name}{_MARK}{sender}" if (name := name_of(load)) else sender


def name_in(sender: str) -> str:
    """The load's name in a signal's sender address. Empty if it has none."""
    return sender.rpartition(_MARK)[0]


class _NamedLoads:
    """Gives each load of a decode scheduler a name, and tells the proxy and the workers."""

    def __init__(self, half: Any) -> None:
        self._half = half
        self._names: dict[str, str] = {}
        wrap(half, "update_state_after_alloc", self._admit)
        wrap(half, "build_connector_meta", self._build)

    def _admit(
        self, admit: Callable[..., None], request: _Attempt, blocks: object, num_external_tokens: int
    ) -> None:
        def submit(inner: Callable[..., object], post: object, *, message: Params) -> object:
            name = self._names[request.request_id] = uuid.uuid4().hex
            return inner(post, message=message | {NAME: name})

        if not num_external_tokens:
            return admit(request, blocks, num_external_tokens)
        with wrap(self._half.executor, "submit", submit):
            return admit(request, blocks, num_external_tokens)

    def _build(self, build: Callable[[], Any]) -> object:
        metadata = build()
        while self._names:
            request_id, name = self._names.popitem()
            if request_id in metadata.requests:
                setattr(metadata.requests[request_id], NAME, name)
        return metadata


class _NamedSends:
    """Passes a load's name on to the prefill workers, and drops a leg that has been sent already."""

    def __init__(self, scheduler: Scheduler, half: Any) -> None:
        self._requests: dict[str, Any] = scheduler.requests
        self._sent: OrderedDict[str, bool] = OrderedDict()
        wrap(half, "build_connector_meta", self._build)

    def _build(self, build: Callable[[], Any]) -> object:
        metadata, named = build(), {}
        for request_id, chunk in metadata.requests.items():
            if isinstance(name := self._requests[request_id].kv_transfer_params.get(NAME), str):
                setattr(chunk, NAME, name)
                named[request_id] = name + shared_id(request_id)
        # A last chunk comes first, so that no other leg writes beside it.
        for request_id in sorted(named, key=lambda each: not metadata.requests[each].chunk_finish):
            if named[request_id] in self._sent:
                del metadata.requests[request_id]
            elif metadata.requests[request_id].chunk_finish:
                self._sent[named[request_id]] = True
                if len(self._sent) > REMEMBERED:
                    self._sent.popitem(last=False)
        return metadata


def _start(scheduler: Scheduler, connector: Any) -> None:
    half = connector.connector_scheduler
    if half.vllm_config.kv_transfer_config.is_kv_consumer:
        _NamedLoads(half)
    else:
        _NamedSends(scheduler, half)


_SEAMS = (
    *SEAMS,
    "Scheduler.requests",
    f"{CONNECTOR}.connector_scheduler",
    *members(
        f"{MODULE}:{HALF}",
        "vllm_config",
        "executor",
        "update_state_after_alloc(request, blocks, num_external_tokens)",
        "build_connector_meta(...)",
        "_access_metaserver(url, message)",
    ),
    f"{MODULE}:ReqMeta.chunk_finish",
)
HOOK = saves.scheduler_hook(CONNECTOR, _start, _SEAMS)
