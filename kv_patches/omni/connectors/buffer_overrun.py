"""A sender writes exactly the payload that the pull was sized for.

Symptom: a request decodes garbage, or another request's data, with no error anywhere.
Cause: the sender writes whatever the key holds now, whatever the size of the receiver's buffer. And
while it writes, `cleanup`, expiry or a second `put` may hand its own buffer to another request; when
it is done it removes the key, even if that now holds a newer payload.
Rule: a pull claims one payload. It is refused unless the sizes agree, the payload's block is held
until the write returns, and only that payload is removed afterwards.

The engine's handler looks its key up afresh, so it is given a key of its own for the claimed payload.
"""

import itertools
import time
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors import holds
from kv_patches.omni.connectors.places import TE, TRANSFER_ENGINE
from kv_patches.runtime import OMNI, Hook, Intervention, Patch, logger, own_class, with_arguments

WRITE_UNCONFIRMED = b"trans_error: the write may still land"
"""Replaces the error reply when the key can no longer show that a write was tried. Any receiver
takes it for an error."""

REFUSED = Intervention("omni_mismatched_pulls", "Pulls refused because their buffer did not fit the payload")

_claims = itertools.count()


class _Claim:
    """Stands in for the listener's reply queue, so that the payload is settled before the reply leaves."""

    def __init__(self, connector: Any, key: str, entry: tuple[Any, ...], replies: Any, done: bytes) -> None:
        """The caller holds the lock of the connector's table."""
        self._connector, self._key, self._entry = connector, key, entry
        self._replies, self._done = replies, done
        addresses, lengths, holder, _owned, is_fast_path, _created = entry
        self._offset = addresses[0] - connector.base_ptr
        self.key = f"{key} (pull {next(_claims)})"
        self._holds = holds.holds_of(connector.allocator)
        self._holds.begin(self._offset)
        connector._local_buffers[self.key] = (
            addresses,
            lengths,
            holder,
            False,
            is_fast_path,
            time.monotonic(),
        )

    def put(self, message: tuple[bytes, bytes]) -> None:
        identity, reply = message
        connector = self._connector
        _addresses, _lengths, holder, owned, *_ = self._entry
        with connector._local_buffers_lock:
            connector._local_buffers.pop(self.key, None)
            current = connector._local_buffers.get(self._key) is self._entry
            if current and reply == self._done:
                del connector._local_buffers[self._key]
                if owned:
                    holder.release()
        self._holds.end(self._offset)
        self._replies.put((identity, reply if current or reply == self._done else WRITE_UNCONFIRMED))


def _apply(module: ModuleType) -> None:
    import msgspec

    decode = msgspec.msgpack.Decoder(module.MooncakeAgentMetadata).decode

    @with_arguments
    def handle(
        wrapped: Any, connector: Any, response_queue: Any, notify_addr: str, identity: bytes, payload: bytes
    ) -> Any:
        if payload.startswith(module.QUERY_INFO):
            return wrapped(response_queue, notify_addr, identity, payload)
        try:
            pull = decode(payload)
        except (msgspec.DecodeError, UnicodeError):
            return wrapped(response_queue, notify_addr, identity, payload)

        with connector._local_buffers_lock:
            entry = connector._local_buffers.get(pull.request_id)
            fits = entry and pull.lengths == entry[1] and len(pull.dst_addrs) == len(pull.lengths)
            claim = fits and _Claim(connector, pull.request_id, entry, response_queue, module.TRANS_DONE)
        if claim:
            pull.request_id = claim.key
            return wrapped(claim, notify_addr, identity, msgspec.msgpack.encode(pull))
        if entry:
            REFUSED.record("%r", pull.request_id)
            logger.error(
                "kv-patches: refused a pull of %r: the payload has %d bytes, and the receiver made room "
                "for %s. If the key was put again, pull with the new metadata.",
                pull.request_id,
                sum(entry[1]),
                pull.lengths[:4],
            )
        response_queue.put((identity, module.TRANS_ERROR))
        return connector._notify_listener(notify_addr)

    holds.install(module)
    wrapt.wrap_function_wrapper(own_class(module, TE), "_handle_pull_request", handle)


PATCH = Patch(
    name="omni.buffer-overrun",
    symptom="A key that is put again overwrites a neighbouring request's buffer in the receiver",
    upstream=(),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(
            TRANSFER_ENGINE,
            _apply,
            seams=(
                *holds.SEAMS,
                f"{TE}._handle_pull_request(response_queue, notify_addr, identity, payload)",
                f"{TE}._notify_listener(notify_addr)",
                f"{TE}._local_buffers",
                f"{TE}._local_buffers_lock",
                "ManagedBuffer.release()",
                "MooncakeAgentMetadata.request_id",
                "MooncakeAgentMetadata.dst_addrs",
                "MooncakeAgentMetadata.lengths",
                "QUERY_INFO",
                "TRANS_DONE",
                "TRANS_ERROR",
            ),
        ),
    ),
    messages=("Released old buffer for duplicate put_key",),
)
