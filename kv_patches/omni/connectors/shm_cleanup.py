"""A shared-memory sender removes its own unread segments, and nobody else's.

Symptom: /dev/shm fills up; or a request waits for ever, because its payload was removed with another's.
Cause: 0.18 removes nothing. 0.26 takes any key that starts or ends with the request's id, and 0.32
only a key that is spelled out. Both remove by name, although the name may be another sender's by then.
Rule: `cleanup` removes the request's keys (see `keys`) or the one key that it spells, and `close`
removes all. Both touch only segments that this connector made (see `segments`).

`cleanup` is replaced, since removing by name is all that the engine's own does.
"""

import contextlib
import functools
import os
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.omni.connectors.keys import owner
from kv_patches.omni.connectors.places import MANY_SENDERS_UPSTREAM, SHARED_MEMORY, SHM, attached
from kv_patches.omni.connectors.segments import (
    Segment,
    Segments,
    inode,
    lock_path,
    locked,
    segment_path,
    unlink,
)
from kv_patches.runtime import OMNI, Hook, Patch, own_class, with_arguments

SEAMS = (
    f"{SHM}.put(from_stage, to_stage, put_key, data)",
    f"{SHM}.cleanup(request_id)",
    f"{SHM}.close()",
    "shm_write_bytes(payload, name)",
)

_INODE = "kv_patches_inode"


def segments_of(connector: Any) -> Segments:
    return attached(connector, "_kv_patches_segments", lambda: Segments(_mirror_for(connector)))


def _mirror_for(connector: Any) -> Any:
    """The engine's list of keys is a set, or from 0.32 a dict with a lock."""
    keys: Any = attached(connector, "_pending_keys", set)
    if isinstance(keys, set):
        return lambda key, pending: keys.add(key) if pending else keys.discard(key)
    lock = connector._pending_keys_lock

    def mirror(key: str, pending: bool) -> None:
        with lock:
            keys.setdefault(key) if pending else keys.pop(key, None)

    return mirror


@with_arguments
def _write(wrapped: Any, _instance: None, payload: bytes, name: Any = None, **kwargs: Any) -> dict[str, Any]:
    """Runs under the key's lock, so the segment that it sees is the one that it made."""
    try:
        handle = wrapped(payload, name, **kwargs)
    except UnicodeError:
        # Python makes the segment before it finds that it cannot track a name that is not ASCII.
        unlink(segment_path(name))
        raise
    handle[_INODE] = inode(segment_path(handle["name"]))
    # A receiver of the key's last payload may have removed the lock file while this put waited for it.
    os.close(os.open(lock_path(handle["name"]), os.O_CREAT | os.O_RDWR, 0o666))
    return handle


@with_arguments
def _put(wrapped: Any, connector: Any, from_stage: str, to_stage: str, put_key: str, data: Any) -> Any:
    result = stored, _size, metadata = wrapped(from_stage, to_stage, put_key, data)
    if not stored:
        _remove_lone_lock(put_key)
    elif "shm" in metadata:
        made = metadata["shm"].pop(_INODE)
        segments_of(connector).add(Segment(put_key, owner(put_key, from_stage, to_stage), made))
    return result


def _remove_lone_lock(key: str) -> None:
    # The put may have failed because its key is not a file's name.
    with contextlib.suppress(OSError, ValueError), locked(lock_path(key)) as taken:
        if taken and not inode(segment_path(key)):
            unlink(lock_path(key))


@with_arguments
def _cleanup(_wrapped: Any, connector: Any, request_id: Any, *args: Any, **kwargs: Any) -> bool:
    name = str(request_id)
    return segments_of(connector).remove(lambda segment: name in (segment.owner, segment.key)) > 0


def _close(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> None:
    segments_of(connector).remove(lambda segment: True)
    wrapped(*args, **kwargs)


@functools.cache
def install(module: ModuleType) -> None:
    """`omni.abort-leak` calls it too, and it acts once."""
    connector = own_class(module, SHM)
    wrapt.wrap_function_wrapper(module, "shm_write_bytes", _write)
    wrapt.wrap_function_wrapper(connector, "put", _put)
    wrapt.wrap_function_wrapper(connector, "cleanup", _cleanup)
    wrapt.wrap_function_wrapper(connector, "close", _close)


PATCH = Patch(
    name="omni.shm-cleanup",
    symptom="Shared-memory cleanup leaves a request's segments behind, or removes another request's",
    upstream=(MANY_SENDERS_UPSTREAM,),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(Hook(SHARED_MEMORY, install, SEAMS),),
    messages=("leaked shared_memory objects to clean up at shutdown",),
)
