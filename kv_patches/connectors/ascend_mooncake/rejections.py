"""Releases the prefill server when a decode server ends a request before it has allocated its blocks.

The request becomes a load of nothing, as one with a full prefix hit is. Stock leaves the prefill server to
hold its KV until the timeout.

Later releases of `MooncakeConnectorV1` and of the pull connector do so at once, and so does this rule for
their earlier ones. No release of the hybrid connector does, and stock serves a decode leg that a proxy
repeats after an abort. So that one waits `REPEAT_S` for a repeat, as long as the engine takes steps.
"""

import time
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

from kv_patches.connectors.ascend_mooncake import params, questions, releases
from kv_patches.connectors.ascend_mooncake.protocols import PullingHalf
from kv_patches.dcp.layout import Layout
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff import fields, fingerprint
from kv_patches.transfer.handoff.admissions import note_unusable
from kv_patches.transfer.handoff.check import BLOCKS, LOAD, REMEMBERED
from kv_patches.transfer.releases import is_clean_up

REPEAT_S = 5.0
"""vllm-ascend's proxies wait for a fraction of that before each of their tries."""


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


def release_pull(inner: Inner[object], half: Any, request: Request) -> object:
    if half._recving_thread is not None and (given := _unread_hand_off(half, request, params.FIELDS)):
        half._recving_thread.add_request(*(given[name] for name in params.ADDRESS))
    return inner(request)


def release_unstaged(inner: Inner[object], half: Any, request: Request) -> object:
    """The D2RH connector releases only what it has staged, and its workers drop a load of nothing.

    It checks no lease, so only vLLM's own clean-up request is released here: nobody repeats that leg.
    """
    if is_clean_up(request) and (given := _unread_hand_off(half, request, params.FIELDS)):
        hand_off: Any = SimpleNamespace(**dict.fromkeys(params.FIELDS) | given)
        configured = Layout(tp=half._prefill_tp_size, pp=half._prefill_pp_size)
        for port, host in params.ports_to_release(hand_off, configured).items():
            questions.tell(host, port, b"done_recving_msg", hand_off.remote_request_id, {})
    return inner(request)


def _name(request: Request) -> int | None:
    given = request.kv_transfer_params
    names = "remote_engine_id", "remote_request_id", BLOCKS, fingerprint.FIELD
    return hash(repr([given.get(name) for name in names])) if isinstance(given, dict) else None


class AbortedLegs:
    """Of the hybrid connector's scheduler half."""

    def __init__(self, half: PullingHalf, scheduler: Scheduler) -> None:
        self._half, self._scheduler = half, scheduler
        self._unread: dict[int | None, tuple[Request, float]] = {}
        self._released: OrderedDict[int | None, None] = OrderedDict()

    def finish(self, inner: Inner[object], request: Request) -> object:
        given = _unread_hand_off(self._half, request, params.FIELDS)
        if given and _name(request) not in self._released:
            # The gate lets a repeat load a hand-off that still has the flag.
            may_be_repeated = given[LOAD] = not is_clean_up(request)
            self._unread[_name(request)] = request, time.monotonic() + (REPEAT_S if may_be_repeated else 0)
        return inner(request)

    def match(self, inner: Inner[object], request: Request) -> object:
        given = request.kv_transfer_params
        if (self._unread or self._released) and given and given.get(LOAD):
            self._unread.pop(name := _name(request), None)
            if name in self._released:
                given[LOAD] = False
                note_unusable(request, "an earlier try of this request has released it")
        return inner(request)

    def build(self, inner: Inner[object]) -> object:
        for name, (request, due) in list(self._unread.items()) if self._unread else ():
            if due <= time.monotonic() or not self._scheduler.has_unfinished_requests():
                del self._unread[name]
                # A repeat that is still queued releases the prefill server itself.
                if name not in map(_name, self._scheduler.requests.values()):
                    self._half._reqs_need_recv[request.request_id] = (request, [], 0)
                    self._released[name] = None
                    if len(self._released) > REMEMBERED:
                        self._released.popitem(last=False)
        return inner()
