"""Who still uses the blocks of a finished request.

1. A finished request is held by its load, if that was under way, and by its save, if a connector
   asked for one.
2. A report ends its own hold and no other.
3. The report that ends the last hold frees the blocks.
4. Any other report about the request is late, and changes nothing.
5. Stock frees at the first report, so some connectors send only one for a request that is aborted
   during its load. After that one, the other is awaited for as long as `stores.patience` says.

Steps in flight are not holds. The free itself waits for them, as it does after a preemption.
"""

from enum import Enum, auto


class Hold(Enum):
    LOAD = auto()
    SAVE = auto()
    EXTRACTION = auto()
    """vllm-omni's copy of the KV for the next stage."""


class Report(Enum):
    LAST = auto()
    NOT_LAST = auto()
    LATE = auto()


class Holds:
    def __init__(self) -> None:
        self.by_request: dict[str, set[Hold]] = {}
        self.deadlines: dict[str, tuple[float, Hold]] = {}

    def add(self, request_id: str, transfer: Hold) -> None:
        self.by_request.setdefault(request_id, set()).add(transfer)

    def end(self, request_id: str, transfer: Hold) -> Report:
        # With no hold, the engine keeps the request for a reason of its own, and any report ends that.
        held = self.by_request.setdefault(request_id, {transfer})
        if transfer not in held:
            return Report.LATE
        held.remove(transfer)
        if transfer is not Hold.EXTRACTION:
            self.deadlines.pop(request_id, None)
        return Report.NOT_LAST if held else Report.LAST

    def overdue(self, now: float) -> list[tuple[str, Hold]]:
        return [(name, transfer) for name, (deadline, transfer) in self.deadlines.items() if deadline <= now]

    def forget(self, request_id: str) -> None:
        self.by_request.pop(request_id, None)
        self.deadlines.pop(request_id, None)
