"""Releases the prefill server when a decode server ends a request before it has allocated its blocks.

The request becomes a load of nothing, as one with a full prefix hit is. Stock leaves the prefill server to
hold its KV until the timeout.

The pull connector's later releases do so for any abort. No release of the hybrid connector does, and stock
serves a decode leg that a proxy repeats after an abort. So that one releases only a rejected leg.
"""

from typing import Any

from kv_patches.connectors.ascend_mooncake import params, releases
from kv_patches.connectors.ascend_mooncake.protocols import PullingHalf
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff import fields
from kv_patches.transfer.handoff.check import LOAD


def _unread_hand_off(half: PullingHalf, request: Request, needed: fields.Fields) -> fields.Params | None:
    """The request's well-formed hand-off, if nothing has read or released it. This marks it as used."""
    given = request.kv_transfer_params
    if not isinstance(given, dict) or not given.get(LOAD) or given.get("do_virtual"):
        return None
    if half.vllm_config.kv_transfer_config.kv_role != "kv_consumer" or fields.malformed(given, needed):
        return None
    given[LOAD] = False
    return given


def release(inner: Inner[object], half: PullingHalf, request: Request) -> object:
    if _unread_hand_off(half, request, params.ADDRESS):
        half._reqs_need_recv[request.request_id] = (request, *releases.no_blocks(half), 0)
    return inner(request)


def release_hybrid(inner: Inner[object], half: PullingHalf, request: Request) -> object:
    if releases.is_clean_up(request) and _unread_hand_off(half, request, params.FIELDS):
        half._reqs_need_recv[request.request_id] = (request, [], 0)
    return inner(request)


def release_pull(inner: Inner[object], half: Any, request: Request) -> object:
    if half._recving_thread is not None and (given := _unread_hand_off(half, request, params.FIELDS)):
        half._recving_thread.add_request(*(given[name] for name in params.ADDRESS))
    return inner(request)
