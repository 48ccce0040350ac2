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
from collections.abc import Callable
from types import ModuleType

from kv_patches.omni.connectors.engine_names import (
    MANY_SENDERS_UPSTREAM,
    SHARED_MEMORY,
    SHM,
    Metadata,
    Put,
    PutResult,
    SharedMemoryConnector,
)
from kv_patches.omni.connectors.keys import owner
from kv_patches.omni.connectors.segments import (
    Segment,
    Segments,
    inode,
    lock_path,
    locked,
    segment_path,
    unlink,
)
from kv_patches.runtime import (
    OMNI,
    Cure,
    Hook,
    Message,
    Patch,
    Side,
    defines,
    members,
    mentions,
    own_class,
    state_of,
    wrap,
)

_SEAMS = (
    *members(SHM, "put(from_stage, to_stage, put_key, data)", "cleanup(request_id)", "close()"),
    "shm_write_bytes(payload, name)",
)
_LISTS_KEYS = defines(f"{SHARED_MEMORY}:{SHM}._pending_keys")
_LISTS_IN_A_DICT = mentions(f"{SHARED_MEMORY}:{SHM}.__init__", "OrderedDict")


def _write(
    inner: Callable[[bytes, str | None], Metadata], payload: bytes, name: str | None = None
) -> Metadata:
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


def _put(
    inner: Put, connector: SharedMemoryConnector, from_stage: str, to_stage: str, put_key: str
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


def _cleanup(_inner: object, connector: SharedMemoryConnector, request_id: object) -> bool:
    name = str(request_id)
    return state_of(connector, Segments).remove(lambda segment: name in (segment.owner, segment.key)) > 0


def _close(inner: Callable[[], None], connector: SharedMemoryConnector) -> None:
    # A connector whose start failed is closed too, when it is collected.
    if hasattr(connector, "_pending_keys"):
        state_of(connector, Segments).remove(lambda segment: True)
    inner()


def _apply(module: ModuleType) -> None:
    connector = own_class(module, SHM)
    wrap(module, "shm_write_bytes", _write)
    wrap(connector, "put", _put)
    wrap(connector, "cleanup", _cleanup)
    wrap(connector, "close", _close)


def _add_list_of_keys(module: ModuleType) -> None:
    """0.18 gets it under upstream's name."""

    def init(inner: Callable[[], None], connector: SharedMemoryConnector) -> None:
        connector._pending_keys = set()
        inner()

    wrap(own_class(module, SHM), "__init__", init)


PATCH = Patch(
    name="omni.shm-cleanup",
    symptom="Shared-memory cleanup leaves a request's segments behind, or removes another request's",
    upstream=(Cure(MANY_SENDERS_UPSTREAM),),
    engine=OMNI,
    offered=">=0.18",
    tested=OMNI.tested(),
    not_needed={},
    hooks=(
        Hook(SHARED_MEMORY, _add_list_of_keys, (f"{SHM}.__init__(...)",), when=~_LISTS_KEYS),
        Hook(SHARED_MEMORY, _apply, _SEAMS, when=~_LISTS_IN_A_DICT),
        Hook(
            SHARED_MEMORY,
            _apply,
            (*_SEAMS, f"{SHM}._pending_keys", f"{SHM}._pending_keys_lock"),
            when=_LISTS_IN_A_DICT,
        ),
    ),
    messages=(Message("leaked shared_memory objects to clean up at shutdown", is_common=True),),
    connector=SHM,
    cause="The sender's cleanup left segments that nobody read",
    side=Side.SENDER,
)
