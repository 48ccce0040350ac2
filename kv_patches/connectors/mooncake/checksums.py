"""Carries a prompt's checksum in the answer to its pull, as no router passes on this connector's hand-off."""

from collections.abc import Sequence

from kv_patches.connectors.mooncake.messages import answering
from kv_patches.connectors.mooncake.protocols import SendMeta
from kv_patches.engine.added_fields import CHECKSUM
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer.checksum.rank import Carried


def attach(inner: Inner[object], worker: object, ready_reqs: Sequence[tuple[str, SendMeta]]) -> object:
    outgoing = state_of(worker, Carried).outgoing
    for request_id, send in ready_reqs if outgoing else ():
        if offer := outgoing.get(send.p_req_id):
            answering.get().added.setdefault(CHECKSUM, {})[request_id] = offer
    return inner(ready_reqs)


def read_answer(inner: Inner[object], worker: object, response: object) -> object:
    if offers := getattr(response, CHECKSUM, None):
        incoming = state_of(worker, Carried).incoming
        incoming.update({name: offer for name, offer in offers.items() if name in incoming})
    return inner(response)
