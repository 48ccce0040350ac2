"""Has a prefill worker refuse a pull that is for another prompt than its KV.

1. Each scheduler gives its workers the fingerprint of a prompt, with the transfer.
2. The decode rank puts its own in the pull. If either side has none, the pull is served.
3. A pull that is refused is given no blocks, so the connector counts it as served and frees the KV. Its
   answer is an error.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.mooncake import listed_media, pull_fields
from kv_patches.connectors.mooncake.listed_media import Listings, ListingSocket
from kv_patches.connectors.mooncake.pull_fields import MODULE, WORKER
from kv_patches.connectors.mooncake.refusing_socket import AnsweringWorker, RefusingSocket, RouterSocket
from kv_patches.runtime import Hook, logger, members, own_class, state_of, wrap
from kv_patches.transfer.handoff import fingerprint
from kv_patches.transfer.handoff.fingerprint import FIELD, Fingerprint
from kv_patches.transfer.refusals import REFUSED

_REFUSAL = "kv-patches: the KV under this transfer_id is for another prompt"


class _HeldSend(Protocol):
    p_req_id: str


class _OfferingWorker(AnsweringWorker, Protocol):
    tp_rank: int
    reqs_need_send: dict[str, _HeldSend]


class _PullOfPrompts(Protocol):
    remote_tp_rank: int
    req_blocks: dict[str, tuple[str, list[Any]]]


ByRequest = dict[str, Fingerprint]

_of_step: ContextVar[ByRequest] = ContextVar("of_step")
"""The tasks that a step starts inherit it."""
_refused: ContextVar[set[str]] = ContextVar("refused")
"""Set in the prefill worker's task that answers a pull."""
_listings: ContextVar[Listings] = ContextVar("listings")
"""Set in the same task: the fingerprints that go back with the answer."""


def attach(metadata: object, fingerprints: ByRequest) -> None:
    """Adds the prompts' fingerprints to a step's metadata, in the scheduler's process."""
    setattr(metadata, FIELD, fingerprints)


def _start_step(inner: Callable[[object], None], worker: object, metadata: object) -> None:
    _of_step.set(getattr(metadata, FIELD, {}))
    inner(metadata)


def _offers(worker: _OfferingWorker) -> ByRequest:
    """For `state_of`: those of the requests that a prefill worker holds."""
    return {}


async def _keep_offers(
    inner: Callable[[object], Awaitable[None]], worker: _OfferingWorker, metadata: object
) -> None:
    offers, new = state_of(worker, _offers), getattr(metadata, FIELD, {})
    if new:
        for request_id in offers.keys() - {send.p_req_id for send in worker.reqs_need_send.values()}:
            del offers[request_id]
        offers.update(new)
    await inner(metadata)


def _needs(worker: object, pull: _PullOfPrompts) -> ByRequest | None:
    known = _of_step.get({})
    return {name: known[name] for name in pull.req_blocks if name in known} or None


async def _answer(
    inner: Callable[[bytes, RouterSocket, _PullOfPrompts], Awaitable[None]],
    worker: _OfferingWorker,
    identity: bytes,
    sock: RouterSocket,
    meta: _PullOfPrompts,
) -> None:
    refused: set[str] = set()
    _refused.set(refused)
    _listings.set(listings := Listings())
    if getattr(meta, FIELD, None):
        sock = RefusingSocket(worker, ListingSocket(worker, sock, listings), refused, _REFUSAL)
    await inner(identity, sock, meta)


def _compare(
    inner: Callable[[Sequence[tuple[str, _HeldSend]], _PullOfPrompts], object],
    worker: _OfferingWorker,
    ready_reqs: Sequence[tuple[str, _HeldSend]],
    agent_meta: _PullOfPrompts,
) -> object:
    offers, needs = state_of(worker, _offers), getattr(agent_meta, FIELD, None) or {}
    for request_id, send in ready_reqs:
        transfer_id, blocks = agent_meta.req_blocks[request_id]
        offer, need = offers.get(send.p_req_id), needs.get(request_id)
        if offer and need and listed_media.is_news(offer, need):
            _listings.get()[transfer_id] = offer
        if offer and need and any(blocks) and (reason := fingerprint.mismatch(offer, need)):
            logger.warning("kv-patches: refused the pull of request %r: %s", request_id, reason)
            if worker.tp_rank == 0 and agent_meta.remote_tp_rank == 0:
                REFUSED.record("%s", reason)
            agent_meta.req_blocks[request_id] = transfer_id, []
            _refused.get().add(request_id)
    return inner(ready_reqs, agent_meta)


def _apply(module: ModuleType) -> None:
    worker = own_class(module, WORKER)
    wrap(worker, "record_send_reqs", _keep_offers)
    wrap(worker, "start_load_kv", _start_step)
    wrap(worker, "send_kv_to_decode", _answer)
    wrap(worker, "_build_transfer_params", _compare)


_SEAMS = (
    *members(
        WORKER,
        "record_send_reqs(metadata)",
        "start_load_kv(metadata)",
        "send_kv_to_decode(identity, sock, meta)",
        "_build_transfer_params(ready_reqs, agent_meta, ...)",
        "reqs_need_send",
        "tp_rank",
        "_xfer_resp_decoder",
    ),
    "SendBlockMeta.p_req_id",
    *members("MooncakeXferMetadata", "req_blocks", "remote_tp_rank"),
)
HOOKS = (Hook(MODULE, _apply, _SEAMS), pull_fields.add_field(FIELD, ByRequest, _needs), listed_media.HOOK)
