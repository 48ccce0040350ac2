"""Symptom: the prefill server dies with `IndexError` when the decode server's store has part of a prompt.

Cause: under `MultiConnector` the store wins the load, and the scheduler allocates blocks for its hit. The
layerwise connector still asks the prefill server to write the whole prompt, into those blocks.

Rule: beside the layerwise connector, the store offers nothing to a request that a prefill server will fill.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.ascend_store import releases
from kv_patches.runtime import ASCEND, Hook, Message, Patch, Side, own_class, wrap
from kv_patches.scheduler.releases import REQUEST, is_kind

_MULTI = "AscendMultiConnector"
_Offer = tuple[int | None, bool]


class _RoutedRequest(Protocol):
    kv_transfer_params: object


class _MultiParent(Protocol):
    _connectors: list[object]


def _match(match: Callable[[_RoutedRequest], _Offer], request: _RoutedRequest) -> _Offer:
    params = request.kv_transfer_params
    return (0, False) if isinstance(params, dict) and params.get("do_remote_prefill") else match(request)


def _build(init: Callable[..., None], parent: _MultiParent, *args: object, **kwargs: object) -> None:
    init(*args, **kwargs)
    if any(is_kind(child, "MooncakeLayerwiseConnector") for child in parent._connectors):
        for child in parent._connectors:
            if is_kind(child, releases.NAME):
                wrap(child, "get_num_new_matched_tokens", _match)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, _MULTI), "__init__", _build)


PATCH = Patch(
    name="worker.ascend-store-layerwise",
    symptom="Beside MooncakeLayerwiseConnector, a hit in AscendStoreConnector kills the prefill server",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/13474",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    hooks=(
        Hook(
            f"{releases.TRANSFER}.ascend_multi_connector",
            _apply,
            (
                f"{_MULTI}.__init__(...)",
                f"{_MULTI}._connectors",
                f"{releases.CONNECTOR}.get_num_new_matched_tokens(request, ...)",
                f"{releases.TRANSFER}.kv_p2p.mooncake_layerwise_connector:MooncakeLayerwiseConnector",
                f"{REQUEST}.kv_transfer_params",
            ),
        ),
    ),
    connector=releases.NAME,
    other_connectors=("MooncakeLayerwiseConnector",),
    side=Side.DECODE,
    cause="The decode server's store won the load, so the prefill server was offered too few blocks",
    messages=(Message("IndexError: list index out of range", within="get_transfer_mappings"),),
)
