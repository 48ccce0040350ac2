"""Scripted transfers that each rank ends in its own time, and the leaf connector that reports them."""

from dataclasses import dataclass, field, replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kv_patches.verify.harness.paged_worker import PagedWorker
from kv_patches.verify.harness.peer import Tables

NAMES_FAILED_REQUESTS = hasattr(base, "KVConnectorTransferResults")


@dataclass(frozen=True)
class Load:
    tokens: int
    """The length of the prefix that the peer has."""
    child: int = 0
    sync: bool = False
    ticks: tuple[int, ...] = (1,)
    """How long each rank takes. The list repeats."""
    fails_on: tuple[int, ...] = ()
    """Ranks."""
    fails_from: int = 0
    """The first position that is lost."""
    names_request: bool = False
    """A failure names the request, not its blocks, on releases that can."""
    again: bool = False
    """It is on offer at each admission, as in a store, and not just the first."""
    heals: bool = False
    """It fails only the first time."""


@dataclass(frozen=True)
class Save:
    child: int = 0
    ticks: tuple[int, ...] = (1,)
    eager: bool = False
    """It starts as the request finishes, so a step that is already in flight can report it."""


@dataclass(frozen=True)
class Plan:
    load: Load | None = None
    saves: tuple[Save, ...] = ()
    empty_pull: int | None = None
    """A child that reports a load with no blocks, as Mooncake does to release the peer's."""
    echo: int | None = None
    """After so many ticks, every rank repeats the report of a transfer that has ended."""
    stutter: bool = False
    """A rank repeats its report while other ranks are still at work."""


@dataclass
class Transfer:
    request: Any
    child: int
    is_save: bool
    ticks: tuple[int, ...]
    pending: set[int]
    """Ranks."""
    tables: Tables = ()
    load: Load | None = None
    positions: range = range(0)
    started: int | None = None

    @property
    def blocks(self) -> set[int]:
        return {block for table in self.tables for block in table if block}


@dataclass
class Reports:
    saved: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


class Wire:
    """A slot holds its KV only when every rank has loaded its part."""

    def __init__(self, worker: PagedWorker, ranks: int, block_size: int) -> None:
        self.transfers: list[Transfer] = []
        self.failed: list[Any] = []
        """The request of each load that failed."""
        self.tick = 0
        self._worker, self._ranks, self._block_size = worker, ranks, block_size

    def order(
        self, request: Any, child: int, is_save: bool, ticks: tuple[int, ...], **details: Any
    ) -> Transfer:
        self.transfers.append(Transfer(request, child, is_save, ticks, set(range(self._ranks)), **details))
        return self.transfers[-1]

    def poll(self, rank: int, child: int) -> Reports:
        reports = Reports()
        for transfer in [each for each in self.transfers if each.child == child and each.started is not None]:
            request_id, plan, load = transfer.request.request_id, transfer.request.plan, transfer.load
            took = 0 if load and load.sync else transfer.ticks[rank % len(transfer.ticks)]
            if self.tick < (transfer.started or 0) + took or (
                rank not in transfer.pending and not plan.stutter
            ):
                continue
            if rank in transfer.pending:
                transfer.pending.remove(rank)
                if load:
                    self._land(transfer, load, rank, reports)
            if not (load and load.sync):
                (reports.saved if transfer.is_save else reports.loaded).add(request_id)
            if not transfer.pending:
                self.transfers.remove(transfer)
                if plan.echo and transfer.tables and not (load and (load.sync or load.again)):
                    self.order(transfer.request, child, transfer.is_save, (plan.echo,), started=self.tick)
        return reports

    def _land(self, transfer: Transfer, load: Load, rank: int, reports: Reports) -> None:
        lost = [at for at in transfer.positions if at >= load.fails_from] if load.fails_on else []
        kv = self._worker.model.kv(transfer.request.prompt_token_ids)
        for table in transfer.tables:
            for at in transfer.positions:
                if table[at // self._block_size]:
                    whole = not transfer.pending and at not in lost
                    self._worker.store[self._worker.slot(table, at)] = kv[at] if whole else -1
        blocks = {table[at // self._block_size] for table in transfer.tables for at in lost} - {0}
        if blocks and rank in {each % self._ranks for each in load.fails_on}:
            self.failed.append(transfer.request)
            if load.names_request and NAMES_FAILED_REQUESTS and not load.sync:
                reports.failed.add(transfer.request.request_id)
            else:
                reports.invalid_blocks |= blocks


@dataclass
class _Orders(base.KVConnectorMetadata):
    identities: list[int]


class WireConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """It does what `request.plan` says. Whoever builds it sets `wire`, `child` and `rank`."""

    wire: Wire
    child: int
    rank: int

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._ordered: list[Transfer] = []
        self._offered = range(0)
        self._reports = Reports()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        load = request.plan.load
        if load is None or load.child != self.child or (request.was_admitted and not load.again):
            return 0, False
        self._offered = range(num_computed_tokens, min(load.tokens, request.num_prompt_tokens - load.sync))
        return len(self._offered), bool(self._offered) and not load.sync

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        request.was_admitted = True
        if num_external_tokens:
            load = request.plan.load
            if load.heals and request in self.wire.failed:
                load = replace(load, fails_on=())
            self._order(
                request, False, load.ticks, tables=blocks.get_block_ids(), load=load, positions=self._offered
            )
        else:
            self._pull_nothing(request)

    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, None]:
        self._pull_nothing(request)
        saves = [save for save in request.plan.saves if save.child == self.child]
        for save in saves:
            started = self.wire.tick if save.eager else None
            self._order(request, True, save.ticks, tables=tuple(map(list, block_ids)), started=started)
        return bool(saves), None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def _pull_nothing(self, request: Any) -> None:
        if request.plan.empty_pull == self.child and not request.has_pulled:
            self._order(request, False, (1, 2))

    def _order(self, request: Any, is_save: bool, ticks: tuple[int, ...], **details: Any) -> None:
        request.has_pulled |= not is_save and request.plan.empty_pull == self.child
        self._ordered.append(self.wire.order(request, self.child, is_save, ticks, **details))

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        ordered, self._ordered = self._ordered, []
        return _Orders([id(transfer) for transfer in ordered if transfer.started is None])

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        for transfer in self.wire.transfers:
            if transfer.started is None and id(transfer) in self._get_connector_metadata().identities:
                transfer.started = self.wire.tick
        self._reports = self.wire.poll(self.rank, self.child)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self._reports.saved, self._reports.loaded

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return base.KVConnectorTransferResults(
            self._reports.saved, self._reports.loaded, self._reports.failed
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._reports.invalid_blocks

    def wait_for_layer_load(self, *args: Any, **kwargs: Any) -> None: ...
    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_for_save(self) -> None: ...
