"""Releases the prefill server when a decode server ends a request before it has allocated its blocks.

The request becomes a load of nothing, as one with a full prefix hit is. Stock leaves the prefill server to
hold its KV until the timeout.

The pull connector's later releases do so for any abort. No release of the hybrid connector does, and stock
serves a decode leg that a proxy repeats after an abort. So that one releases only a rejected leg.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.ascend_mooncake import parameters as ascend
from kv_patches.runtime import Hook, Sign, defines, members, mentions, own_class, wrap
from kv_patches.transfer.handoff import fields

_HALF, _PULL_HALF = "MooncakeConnectorScheduler", "MooncakePullConnectorScheduler"
_PULL = "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.pull_scheduler"


class _RejectedRequest(Protocol):
    request_id: str
    kv_transfer_params: object


def _unread_hand_off(half: Any, request: _RejectedRequest) -> fields.Params | None:
    """The request's well-formed hand-off, if nothing has read or released it. This marks it as used."""
    params = request.kv_transfer_params
    if not isinstance(params, dict) or not params.get("do_remote_prefill") or params.get("do_virtual"):
        return None
    role = half.vllm_config.kv_transfer_config.kv_role
    if role != "kv_consumer" or fields.malformed(params, ascend.FIELDS):
        return None
    params["do_remote_prefill"] = False
    return params


def _finish(inner: Callable[[_RejectedRequest], object], half: Any, request: _RejectedRequest) -> object:
    if getattr(request, "abort_immediately", False) and _unread_hand_off(half, request):
        half._reqs_need_recv[request.request_id] = (request, [], 0)
    return inner(request)


def _finish_pull(inner: Callable[[_RejectedRequest], object], half: Any, request: _RejectedRequest) -> object:
    if half._recving_thread is not None and (params := _unread_hand_off(half, request)):
        half._recving_thread.add_request(
            params["remote_host"], params["remote_port"], params["remote_request_id"]
        )
    return inner(request)


def _patch_pull(module: ModuleType) -> None:
    wrap(own_class(module, _PULL_HALF), "request_finished", _finish_pull)


PULL_HOOK = Hook(
    _PULL,
    _patch_pull,
    members(_PULL_HALF, "request_finished(request, ...)", "_recving_thread", "vllm_config"),
    defines(_PULL) & ~mentions(f"{_PULL}:{_PULL_HALF}.request_finished", "_recving_thread"),
)


def hybrid_hook(module: str, when: Sign) -> Hook:
    def apply(imported: ModuleType) -> None:
        wrap(own_class(imported, _HALF), "request_finished_all_groups", _finish)

    seams = members(_HALF, "request_finished_all_groups(request, ...)", "_reqs_need_recv", "vllm_config")
    is_mended = mentions(f"{module}:{_HALF}.request_finished_all_groups", "_reqs_need_recv")
    return Hook(module, apply, seams, when & ~is_mended)
