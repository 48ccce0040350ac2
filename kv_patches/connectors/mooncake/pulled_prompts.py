"""Has a prefill worker refuse a pull that is for another prompt than its KV.

1. Each scheduler gives its workers the fingerprint of a prompt, with the transfer. Each worker adds the
   order of its pages, which its attention backend may have chosen.
2. The decode rank puts its own in the pull. If either side has none, the pull is served.
"""

from collections.abc import Awaitable, Sequence
from contextvars import ContextVar

from kv_patches.connectors.mooncake import layouts, listed_media
from kv_patches.connectors.mooncake.messages import answering
from kv_patches.connectors.mooncake.protocols import SendMeta, VllmMooncakeWorker, XferMetadata
from kv_patches.engine.added_fields import PROMPT
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff import fingerprint
from kv_patches.transfer.handoff.fingerprint import Fingerprint

_of_step: ContextVar[dict[str, Fingerprint]] = ContextVar("of_step")
"""The tasks that a step starts inherit it."""


def start_step(inner: Inner[None], worker: object, metadata: object) -> None:
    _of_step.set(getattr(metadata, PROMPT, {}))
    inner(metadata)


def needs(worker: VllmMooncakeWorker, pull: XferMetadata) -> dict[str, Fingerprint] | None:
    known = _of_step.get({})
    own = layouts.of_pages(worker)
    return {name: known[name] | own for name in pull.req_blocks if name in known} or None


class HeldPrompts:
    """The fingerprints of the requests that a prefill worker holds. Only its sender loop uses this."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        self._worker = worker
        self._offers: dict[str, Fingerprint] = {}

    async def record(self, inner: Inner[Awaitable[None]], metadata: object) -> None:
        table = self._worker.reqs_need_send
        if len(self._offers) > 2 * len(table):
            held = {send.p_req_id for send in table.values()}
            self._offers = {name: offer for name, offer in self._offers.items() if name in held}
        self._offers.update(getattr(metadata, PROMPT, {}))
        await inner(metadata)

    def compare(
        self, inner: Inner[object], ready_reqs: Sequence[tuple[str, SendMeta]], agent_meta: XferMetadata
    ) -> object:
        needed, own = getattr(agent_meta, PROMPT, None) or {}, layouts.of_pages(self._worker)
        for request_id, send in ready_reqs:
            if (offer := self._offers.get(send.p_req_id)) and (need := needed.get(request_id)):
                if listed_media.is_news(offer, need):
                    answering.get().added.setdefault(PROMPT, {})[send.transfer_id] = offer
                if reason := fingerprint.mismatch(offer | own, need):
                    answering.get().refuse(request_id, f"refused a pull: {reason}")
        return inner(ready_reqs, agent_meta)
