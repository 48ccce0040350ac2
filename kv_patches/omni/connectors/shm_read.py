"""A shared-memory `get` returns the whole payload, or leaves it where it is.

Symptom: a payload is consumed and lost, a lock file stays behind, or `get` raises or blocks.
Cause: 0.18 tests the payload's truth after it has removed the segment, which raises for a tensor,
and gives up on metadata that is meant for another transport. Every release trusts the handle, so an
old one consumes a newer payload by halves, and removes the lock file only after releasing it, by when
it may guard the key's next payload.
Rule: metadata with no handle falls back on the key. A handle must fit its segment. The segment and
its lock file go together, under the lock, and a sender that keeps the lock is not waited for.

`_get_data_with_lock` is replaced, since no wrapper can act between its read and its unlock.
"""

import contextlib
import os
import reprlib
import sys

from kv_patches.omni.connectors.declaration import MANY_SENDERS_UPSTREAM, SHARED_MEMORY, SHM, declare
from kv_patches.omni.connectors.metadata import Malformed, whole_number
from kv_patches.omni.connectors.protocols import GetResult, Metadata, SharedMemoryConnector
from kv_patches.omni.connectors.segments import locked, segment_path, unlink
from kv_patches.runtime import Cure, Inner, Intervention, Message, Side, logger

LOCK_WAIT_S = 0.1

REFUSED = Intervention("omni_bad_shm_handles", "Shared-memory gets refused for their handle")


def _checked(handle: object) -> Metadata:
    if not isinstance(handle, dict):
        raise Malformed(f"the handle is a {type(handle).__name__}, not a dict")
    name = handle.get("name")
    if not isinstance(name, str) or not 0 < len(name) < 256 or "/" in name or "\0" in name:
        raise Malformed(f"name is {reprlib.repr(name)}, not a segment's name")
    return {**handle, "size": whole_number("size", handle.get("size"), 1)}


def get(
    inner: Inner[GetResult],
    _connector: object,
    from_stage: str,
    to_stage: str,
    get_key: str,
    metadata: object = None,
) -> GetResult:
    if isinstance(metadata, dict) and get_key in metadata:
        metadata = metadata[get_key]
    if not isinstance(metadata, dict) or "shm" not in metadata:
        is_inline = isinstance(metadata, dict) and "inline_bytes" in metadata
        return inner(from_stage, to_stage, get_key, metadata if is_inline else None)
    try:
        handle = _checked(metadata["shm"])
    except Malformed as reason:
        REFUSED.record("%r", get_key)
        logger.error("kv-patches: get(%r) failed on its metadata: %s", get_key, reason)
        return None
    return inner(from_stage, to_stage, get_key, {get_key: {**metadata, "shm": handle}})


def _check_size(handle: Metadata) -> None:
    # Whether the segment exists is for the engine's read to say.
    with contextlib.suppress(FileNotFoundError):
        if (size := os.stat(segment_path(handle["name"])).st_size) != handle["size"]:
            REFUSED.record("%r", handle["name"])
            raise Malformed(f"it has {size} bytes, not {handle['size']}: its key was put again")


def read(_inner: object, connector: SharedMemoryConnector, lock_file: str, shm_handle: Metadata) -> GetResult:
    try:
        with locked(lock_file, LOCK_WAIT_S) as taken:
            if not taken:
                if os.path.exists(lock_file):
                    return None
                raise FileNotFoundError("it was read or cleaned up")
            _check_size(shm_handle)
            data = sys.modules[SHARED_MEMORY].shm_read_bytes(shm_handle)
            unlink(lock_file)
        return connector.deserialize_obj(data), shm_handle["size"]
    except Exception as error:
        logger.error("kv-patches: could not read the segment %r: %r", shm_handle["name"], error)
        return None


PATCH = declare(
    name="omni.shm-read",
    symptom="A shared-memory payload is consumed and lost: a bare tensor, or one whose key was put again",
    upstream=(Cure(MANY_SENDERS_UPSTREAM),),
    messages=(
        Message("Boolean value of Tensor with more than one value is ambiguous", within="shm"),
        "SharedMemoryConnector shm get failed for req",
    ),
    connector=SHM,
    cause="The receiver removed the segment, and then failed to return its payload",
    side=Side.RECEIVER,
)
