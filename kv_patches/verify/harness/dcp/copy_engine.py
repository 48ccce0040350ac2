"""The transport between ranks in one process. It keeps a record of every copy."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any


@dataclass
class CopyEngine:
    """Stands where the connector expects Mooncake's `TransferEngine`, and copies within the process."""

    regions: list[tuple[int, int, Any]] = field(default_factory=list)
    """The start, end and owner of each tensor."""
    writes: list[tuple[int, int]] = field(default_factory=list)
    """The address and length of each descriptor."""
    on_read: Callable[[Any], None] = lambda owner: None
    broken: Callable[[Any], bool] = lambda owner: False
    """Whether reads from this owner fail."""

    def add(self, tensor: Any, owner: Any) -> None:
        storage = tensor.untyped_storage()
        self.regions.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes(), owner))

    def get_rpc_port(self) -> int:
        return 1

    def batch_transfer_sync_read(
        self, session: str, local: Sequence[int], remote: Sequence[int], lengths: Sequence[int]
    ) -> int:
        for destination, source, length in zip(local, remote, lengths, strict=True):
            owner = self._owner(source, length)
            if owner is None or self._owner(destination, length) is None or self.broken(owner):
                return -1
            self.on_read(owner)
            self.writes.append((destination, length))
        return self.copy(session, local, remote, lengths)

    def copy(self, session: str, local: Sequence[int], remote: Sequence[int], lengths: Sequence[int]) -> int:
        for destination, source, length in zip(local, remote, lengths, strict=True):
            ctypes.memmove(destination, source, length)
        return 0

    def wrote_twice(self) -> bool:
        ordered = sorted(self.writes)
        return any(start + length > after for (start, length), (after, _) in pairwise(ordered))

    def _owner(self, address: int, length: int) -> Any:
        return next((owner for start, end, owner in self.regions if start <= address <= end - length), None)
