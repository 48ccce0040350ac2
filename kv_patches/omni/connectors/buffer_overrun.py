"""A sender writes exactly the payload that the pull was sized for.

Symptom: a request decodes garbage, or another request's data, with no error anywhere.
Cause: the sender writes whatever the key holds now, whatever the size of the receiver's buffer. And
while it writes, `cleanup`, expiry or a second `put` may hand its own buffer to another request; when
it is done it removes the key, even if that now holds a newer payload.
Rule: a pull is for one payload. It is refused unless the sizes agree, the payload's block is held
until the write returns, and only that payload is removed afterwards.

The engine's handler looks its key up afresh, so it is given a key of its own for that payload.
"""

import itertools
import sys
import time
from typing import Any

from kv_patches.omni.connectors.blocks_in_use import BlocksInUse
from kv_patches.omni.connectors.declaration import TE, TRANSFER_ENGINE, declare
from kv_patches.omni.connectors.protocols import PoolEntry, TransferEngineConnector
from kv_patches.runtime import Inner, Intervention, Side, logger, state_of

WRITE_UNCONFIRMED = b"trans_error: the write may still land"
"""Replaces the error reply when the key can no longer show that a write was tried. Any receiver
takes it for an error."""

REFUSED = Intervention("omni_mismatched_pulls", "Pulls refused because their buffer did not fit the payload")

_numbers = itertools.count()


class _PayloadWrite:
    """Stands in for the listener's reply queue, so that the payload is freed before the reply leaves."""

    def __init__(self, connector: TransferEngineConnector, key: str, replies: Any, done: bytes) -> None:
        """The caller holds the lock of the connector's table."""
        self._connector, self._key, self._replies, self._done = connector, key, replies, done
        self._entry = entry = connector._local_buffers[key]
        self._payload = payload = PoolEntry(*entry[: len(PoolEntry._fields)])
        self._offset = payload.addresses[0] - connector.base_ptr
        self._blocks = state_of(connector.allocator, BlocksInUse)
        self._blocks.begin(self._offset)
        self.key = f"{key} (pull {next(_numbers)})"
        borrowed = payload._replace(owned=False, created=time.monotonic())
        connector._local_buffers[self.key] = (*borrowed, *entry[len(borrowed) :])

    def put(self, message: tuple[bytes, bytes], /) -> None:
        identity, reply = message
        connector = self._connector
        with connector._local_buffers_lock:
            connector._local_buffers.pop(self.key, None)
            current = connector._local_buffers.get(self._key) is self._entry
            if current and reply == self._done:
                del connector._local_buffers[self._key]
                if self._payload.owned:
                    self._payload.buffer.release()
        self._blocks.end(self._offset)
        self._replies.put((identity, reply if current or reply == self._done else WRITE_UNCONFIRMED))


def handle_pull(
    inner: Inner[None],
    connector: TransferEngineConnector,
    response_queue: Any,
    notify_addr: str,
    identity: bytes,
    payload: bytes,
) -> None:
    import msgspec

    module = sys.modules[TRANSFER_ENGINE]
    if payload.startswith(module.QUERY_INFO):
        return inner(response_queue, notify_addr, identity, payload)
    try:
        pull = msgspec.msgpack.decode(payload, type=module.MooncakeAgentMetadata)
    except (msgspec.DecodeError, UnicodeError):
        return inner(response_queue, notify_addr, identity, payload)

    write = None
    with connector._local_buffers_lock:
        entry = connector._local_buffers.get(pull.request_id)
        if entry and pull.lengths == entry[1] and len(pull.dst_addrs) == len(pull.lengths):
            write = _PayloadWrite(connector, pull.request_id, response_queue, module.TRANS_DONE)
    if write:
        pull.request_id = write.key
        return inner(write, notify_addr, identity, msgspec.msgpack.encode(pull))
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


PATCH = declare(
    name="omni.buffer-overrun",
    symptom="A key that is put again overwrites a neighbouring request's buffer in the receiver",
    messages=("Released old buffer for duplicate put_key",),
    connector=TE,
    cause="A key was put again, and the sender writes the new payload whatever the size of the pull's buffer",
    side=Side.SENDER,
)
