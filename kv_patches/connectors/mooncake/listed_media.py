"""Tells a decode scheduler which media the prefill server had, by which it knows a stand-in.

With this connector the router passes no answer on. So its fingerprint takes the way of the KV:

1. The prefill worker adds it to its answer, unless both servers were sent the media themselves.
2. The decode worker reports it as the step's worker metadata, no later than the end of the load.
3. The scheduler gives it to `handoff/stand_ins.py`.
"""

from typing import Any

from kv_patches.engine.added_fields import PROMPT
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer.handoff import fingerprint, stand_ins
from kv_patches.transfer.handoff.fingerprint import Fingerprint


class Listings(dict[str, Fingerprint]):
    """Prefill fingerprints by `transfer_id`. Only a patched scheduler is sent any, so it can read this."""

    def aggregate(self, other: "Listings") -> "Listings":
        return Listings(self | other)


def is_news(offer: Fingerprint, need: Fingerprint) -> bool:
    ours, theirs = fingerprint.entries(need), fingerprint.entries(offer)
    if ours is None or theirs is None:
        return False
    return ours.keys() != theirs.keys() or any(entry.form for entry in ours.values())


def _received(worker: object) -> Listings:
    """For `state_of`: what the receiver's thread has for the next step."""
    return Listings()


def read_answer(inner: Inner[None], worker: object, response: object) -> None:
    if listings := getattr(response, PROMPT, None):
        state_of(worker, _received).update(listings)
    inner(response)


def report(inner: Inner[object], connector: Any) -> object:
    received = state_of(connector.connector_worker, _received)
    return inner() or Listings(received.popitem() for _ in range(len(received))) or None


def tell_scheduler(inner: Inner[None], connector: object, connector_output: Any) -> None:
    if isinstance(listings := connector_output.kv_connector_worker_meta, Listings):
        stand_ins.learn(listings)
    inner(connector_output)
