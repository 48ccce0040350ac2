"""Counts what the patches do to requests. The first of each kind in a process is logged."""

import os
import threading
from collections.abc import Sequence

from kv_patches.runtime.board import BOARD
from kv_patches.runtime.log import logger

INTERVENTIONS: dict[str, "Intervention"] = {}


class Intervention:
    """Declared at module level, and shown in /metrics as `kv_patches_<name>_total`."""

    def __init__(
        self, name: str, description: str, reasons: Sequence[str] = (), label: str = "reason"
    ) -> None:
        """With `reasons`, it has `label`, and each record names one of them."""
        if name in INTERVENTIONS:
            raise ValueError(f"the intervention {name!r} is declared twice")
        self.name = name
        self.description = description
        self.reasons = reasons
        self.labels = [label] if reasons else []
        self._start()
        os.register_at_fork(after_in_child=self._start)
        INTERVENTIONS[name] = self

    def _start(self) -> None:
        self.count = 0
        self._lock = threading.RLock()

    def key(self, reason: str = "") -> str:
        """The name of its number on the board."""
        return f"{self.name} {reason}".strip()

    def record(self, detail: str, *args: object, reason: str = "") -> None:
        """Count one. `detail` is a logging format: use %r for anything that a client sent."""
        with self._lock:
            self.count += 1
            first = self.count == 1
        BOARD.add(self.key(reason))
        if first:
            logger.info(f"kv-patches: first of kv_patches_{self.name}_total: {detail}", *args)
