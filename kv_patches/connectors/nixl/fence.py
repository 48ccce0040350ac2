"""Finds out when a read that NIXL has failed can no longer land.

A read is many requests to the transport. If NIXL cannot post one of them, it reports an error and forgets
those that it has posted, which still land. Releasing the handle succeeds, and does not stop them.

Over UCX every read ends with a flush of its connections, which completes after all that was posted on them
before. So the read is posted again, and the failed one has ended when that one has landed. If it fails too,
its first descriptor alone is read, for the flush. A connection that NIXL has dropped, or that fails even
this read, carries none of them.
"""

import contextlib
from collections.abc import Container, Sequence
from typing import NamedTuple

from kv_patches.connectors.nixl.protocols import DONE, IN_PROGRESS, AgentName, NixlAgent


class Descriptors(NamedTuple):
    """The arguments of `make_prepped_xfer`. Each side is NIXL's handle for a list."""

    operation: str
    local_side: object
    local_indices: Sequence[int]
    remote_side: object
    remote_indices: Sequence[int]


class Fence:
    def __init__(self, agent: NixlAgent, source: AgentName, read: Descriptors) -> None:
        self._agent, self._source = agent, source
        first = read._replace(local_indices=read.local_indices[:1], remote_indices=read.remote_indices[:1])
        self._attempts = [read, first]
        self._handle: object = None

    def has_ended(self, sides: Container[object]) -> bool:
        """`sides` are the lists of descriptors that have not been released."""
        while self._attempts:
            state = self._poll(self._attempts[0], sides)
            if state == IN_PROGRESS:
                return False
            del self._attempts[: None if state == DONE else 1]
            handle, self._handle = self._handle, None
            if handle is not None:
                with contextlib.suppress(Exception):
                    self._agent.release_xfer_handle(handle)
        return True

    def _poll(self, read: Descriptors, sides: Container[object]) -> str | None:
        """The state of an attempt, which is posted at the first call. None if NIXL refuses it."""
        try:
            if self._handle is None:
                if read.remote_side not in sides or not self._agent.check_remote_metadata(self._source):
                    return None
                self._handle = self._agent.make_prepped_xfer(*read)
                self._agent.transfer(self._handle)
            return self._agent.check_xfer_state(self._handle)
        except Exception:
            return None
