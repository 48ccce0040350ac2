"""A shared-memory sender removes its own unread segments, and nobody else's.

Symptom: /dev/shm fills up; or a request waits for ever, because its payload was removed with another's.
Cause: 0.18 removes nothing. 0.26 takes any key that starts or ends with the request's id, and 0.32
only a key that is spelled out. Both remove by name, although the name may be another sender's by then.
Rule: `cleanup` removes the request's keys (see `keys`) or the one key that it spells, and `close`
removes all. Both touch only segments that this connector made (see `segments`).

`cleanup` is replaced, since removing by name is all that the engine's own does.
"""

import contextlib
import os

from kv_patches.omni.connectors.declaration import MANY_SENDERS_UPSTREAM, SHM, declare
from kv_patches.omni.connectors.keys import owner
from kv_patches.omni.connectors.protocols import Metadata, PutResult, SharedMemoryConnector
from kv_patches.omni.connectors.segments import (
    Segment,
    Segments,
    inode,
    lock_path,
    locked,
    segment_path,
    unlink,
)
from kv_patches.runtime import Cure, Inner, Message, Side, state_of


def write(inner: Inner[Metadata], payload: bytes, name: str | None = None) -> Metadata:
    """Runs under the key's lock."""
    try:
        handle = inner(payload, name)
    except UnicodeError:
        # Python makes the segment before it finds that it cannot track a name that is not ASCII.
        unlink(segment_path(str(name)))
        raise
    if name is not None:
        # A receiver of the key's last payload may have removed the lock file while this put waited for it.
        os.close(os.open(lock_path(name), os.O_CREAT | os.O_RDWR, 0o666))
    return handle


def put(
    inner: Inner[PutResult], connector: SharedMemoryConnector, from_stage: str, to_stage: str, put_key: str
) -> PutResult:
    result = inner(from_stage, to_stage, put_key)
    key = str(put_key)
    if result[0]:
        # There is no inode if the payload has been read already, or went inline.
        segment = Segment(key, owner(key, from_stage, to_stage), inode(segment_path(key)))
        state_of(connector, Segments).add(segment)
    else:
        _remove_lone_lock(key)
    return result


def _remove_lone_lock(key: str) -> None:
    # The put may have failed because its key is not a file's name.
    with contextlib.suppress(OSError, ValueError), locked(lock_path(key)) as taken:
        if taken and not inode(segment_path(key)):
            unlink(lock_path(key))


def cleanup(_inner: object, connector: SharedMemoryConnector, request_id: object) -> bool:
    name = str(request_id)
    return state_of(connector, Segments).remove(lambda segment: name in (segment.owner, segment.key)) > 0


def close(inner: Inner[None], connector: SharedMemoryConnector) -> None:
    state_of(connector, Segments).remove(lambda segment: True)
    inner()


PATCH = declare(
    name="omni.shm-cleanup",
    symptom="Shared-memory cleanup leaves a request's segments behind, or removes another request's",
    upstream=(Cure(MANY_SENDERS_UPSTREAM),),
    messages=(Message("leaked shared_memory objects to clean up at shutdown", is_common=True),),
    connector=SHM,
    cause="The sender's cleanup left segments that nobody read",
    side=Side.SENDER,
)
