"""Lets the first of `n` samples load through vllm-ascend's layerwise connector.

A sample's id is its body's, behind its index and an underscore. The proxy knows only the body's id, and
passes the body on as it is. So the prefill server has `n` samples too. Each writes the same KV to the blocks
that were named, and signals under its own id.

1. The first sample asks the proxy by the body's id. The others get a copy of its KV, as `samples` says.
2. Its load ends when all `n` have signalled, so that no write comes later. If the proxy has sent the body
   with an `n` of 1, that is when the body's own id has. `ascend_layerwise/loads.py` waits for them.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from kv_patches.connectors.ascend_layerwise import signals
from kv_patches.connectors.ascend_layerwise.signals import HALF
from kv_patches.runtime import Hook, members, own_class, wrap
from kv_patches.transfer.handoff import check
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.prompts import HandedRequest

FIRST = "0_"
_FIELD = "kv_patches_writers"
_STEP = "MooncakeLayerwiseConnectorMetadata"


def _writers(request_id: str, params: Params | None) -> int:
    return check.readers(params) if params and request_id.startswith(FIRST) else 1


def _ask_by_body(inner: Callable[[HandedRequest], None], half: Any, request: HandedRequest) -> None:
    def submit(inner: Callable[..., object], post: object, *, message: Params) -> object:
        return inner(post, message=message | {"request_id": message["request_id"].removeprefix(FIRST)})

    if _writers(request.request_id, request.kv_transfer_params) == 1:
        return inner(request)
    with wrap(half.executor, "submit", submit):
        return inner(request)


def _add_to_step(
    inner: Callable[[str, object, Params], None],
    step: object,
    request_id: str,
    local_block_ids: object,
    kv_transfer_params: Params,
) -> None:
    inner(request_id, local_block_ids, kv_transfer_params)
    count = _writers(request_id, kv_transfer_params)
    if count > 1 and local_block_ids and not kv_transfer_params.get(check.HAND_OFF):
        vars(step).setdefault(_FIELD, {})[request_id] = count


def writers(metadata: object) -> dict[str, int]:
    """`n` for each first sample that starts to load in a step."""
    return getattr(metadata, _FIELD, {})


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, HALF), "update_state_after_alloc", _ask_by_body)
    wrap(own_class(module, _STEP), "add_new_req", _add_to_step)


HOOK = Hook(
    signals.MODULE,
    _apply,
    (
        *members(HALF, "update_state_after_alloc(request, ...)", "executor"),
        f"{_STEP}.add_new_req(request_id, local_block_ids, kv_transfer_params, ...)",
    ),
)
