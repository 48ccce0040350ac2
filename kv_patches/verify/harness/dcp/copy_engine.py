"""The transport between ranks in one process. It keeps a record of every copy."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from unittest import mock

from kv_patches.runtime import wrap


class StalledPath:
    """A path that stalls for a minute. The binding returns -1 at its timeout, and cancels nothing."""

    def __init__(self) -> None:
        self.began, self.is_over = threading.Event(), threading.Event()
        self._late: list[Callable[[], int]] = []

    @property
    def has_timed_out(self) -> bool:
        return bool(self._late)

    def transfer(self, copy: Callable[[], int], timeout_s: int) -> int:
        if not self.is_over.is_set() and timeout_s < 60:
            self._late.append(copy)
            self.began.set()
            return -1
        self.began.set()
        return copy() if self.is_over.wait(30) else -1

    def end(self) -> None:
        while self._late:
            self._late.pop(0)()
        self.is_over.set()


class ScriptedBinding:
    stall: StalledPath | None = None
    _timeout_s = 30

    def initialize(self, *settings: object) -> int:
        self._timeout_s = int(os.environ.get("MC_TRANSFER_TIMEOUT", 30))
        return 0

    def over_the_path(self, copy: Callable[[], int]) -> int:
        return self.stall.transfer(copy, self._timeout_s) if self.stall else copy()

    def as_global_engine(self) -> Any:
        """vllm-ascend's own holder of a process's engine, which builds this one."""
        from vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine import GlobalTE

        holder = GlobalTE()
        holder.register_buffer = lambda *_: None

        def build(get: Callable[[], object]) -> object:
            with mock.patch.object(sys.modules["mooncake.engine"], "TransferEngine", lambda: self):
                return get()

        wrap(holder, "get_transfer_engine", build)
        return holder


@dataclass
class CopyEngine(ScriptedBinding):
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
        return self.over_the_path(lambda: self.copy(session, local, remote, lengths))

    def copy(self, session: str, local: Sequence[int], remote: Sequence[int], lengths: Sequence[int]) -> int:
        for destination, source, length in zip(local, remote, lengths, strict=True):
            ctypes.memmove(destination, source, length)
        return 0

    def wrote_twice(self) -> bool:
        ordered = sorted(self.writes)
        return any(start + length > after for (start, length), (after, _) in pairwise(ordered))

    def _owner(self, address: int, length: int) -> Any:
        return next((owner for start, end, owner in self.regions if start <= address <= end - length), None)
