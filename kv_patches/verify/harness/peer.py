"""The other server or the store, and a KV connector that does with it what each request's script says.

Each rank ends its part of a transfer in its own time. A slot holds its KV only when every TP rank of
its stage has loaded its part.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.request import RequestStatus

from kv_patches.engine import proved
from kv_patches.verify import Fault
from kv_patches.verify.harness.server import answers

Tables = Sequence[Sequence[int]]
"""A request's blocks in each cache group."""
NAMES_FAILED_REQUESTS = hasattr(base, "KVConnectorTransferResults")
_NOT_LOADED = -1

proved.PREEMPTED_ON_A_PRODUCER.add(f"{__name__}:")
proved.DECLINED.add(f"{__name__}:")
proved.ONLY_HAND_OFF.add(f"{__name__}:")


def transfer(role: str = "kv_both", children: int = 1, policy: str = "recompute") -> dict[str, Any]:
    """`Setup.transfer`: one scripted connector, or several under `MultiConnector`."""
    leaf = {"kv_connector": "PeerConnector", "kv_connector_module_path": __name__, "kv_role": role}
    several = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [leaf] * children},
    }
    return {**(several if children > 1 else leaf), "kv_role": role, "kv_load_failure_policy": policy}


@dataclass(frozen=True)
class Load:
    tokens: int
    """The length of the prefix that the peer has."""
    child: int = 0
    sync: bool = False
    ticks: tuple[int, ...] = (1,)
    """How many steps each rank takes. The list repeats."""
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
    hands_off: bool = False
    """It is for a decode server. So it must hold the whole prompt, and an aborted request has none."""


@dataclass(frozen=True)
class Transfers:
    """One request's script."""

    load: Load | None = None
    saves: tuple[Save, ...] = ()
    empty_pull: int | None = None
    """A child that reports a load with no blocks, as Mooncake does to release the peer's."""
    echo: int | None = None
    """After so many ticks, every rank repeats the report of a transfer that has ended."""
    stutter: bool = False
    """A rank repeats its report while other ranks are still at work."""


NO_TRANSFERS = Transfers()
HAND_OFF = Transfers(saves=(Save(hands_off=True),))


@dataclass(eq=False)
class OpenTransfer:
    request: Any
    script: Load | Save
    pending: set[int]
    """Ranks."""
    tables: Tables = ()
    positions: range = range(0)
    started: int | None = None

    @property
    def is_sync(self) -> bool:
        return isinstance(self.script, Load) and self.script.sync

    @property
    def blocks(self) -> set[int]:
        return {block for table in self.tables for block in table if block}


@dataclass
class _Reports:
    saved: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    invalid_blocks: set[int] = field(default_factory=set)


class Peer:
    def __init__(self, layers: list[list[tuple[int, Any]]], tp: int) -> None:
        """`layers` are by PP stage, each with the index of its cache group."""
        self.scripts: dict[str, Transfers] = {}
        """By request id."""
        self.open: list[OpenTransfer] = []
        self.failed: list[Any] = []
        """The request of each load that failed."""
        self.prompts: WeakKeyDictionary[Any, Sequence[int]] = WeakKeyDictionary()
        """By request, the prompt as the model sees it, where images or an adapter change that."""
        self.tick = 0
        self.layers, self._tp, self._ranks = layers, tp, tp * len(layers)

    def order(self, request: Any, script: Load | Save, **details: Any) -> OpenTransfer:
        self.open.append(OpenTransfer(request, script, set(range(self._ranks)), **details))
        return self.open[-1]

    def poll(self, rank: int, child: int, reports: _Reports) -> None:
        for each in [each for each in self.open if each.script.child == child and each.started is not None]:
            script, habits = each.script, self.scripts[each.request.request_id]
            took = 0 if each.is_sync else script.ticks[rank % len(script.ticks)]
            if self.tick < (each.started or 0) + took or not (rank in each.pending or habits.stutter):
                continue
            if rank in each.pending:
                each.pending.remove(rank)
                if isinstance(script, Load):
                    self._land(each, script, rank, reports)
                elif script.hands_off and each.tables:
                    self._check_hand_off(each, self.layers[rank // self._tp])
            if not each.is_sync:
                (reports.loaded if isinstance(script, Load) else reports.saved).add(each.request.request_id)
            if not each.pending:
                self.open.remove(each)
                repeats = isinstance(script, Load) and (script.sync or script.again)
                if habits.echo and each.tables and not repeats:
                    self.order(each.request, replace(script, ticks=(habits.echo,)), started=self.tick)

    def _prompt(self, request: Any) -> Sequence[int]:
        return self.prompts.get(request, request.prompt_token_ids)

    def _land(self, transfer: OpenTransfer, load: Load, rank: int, reports: _Reports) -> None:
        if not (positions := transfer.positions):
            return
        lost = range(max(load.fails_from, positions.start), positions.stop) if load.fails_on else range(0)
        is_last = all(other // self._tp != rank // self._tp for other in transfer.pending)
        valid = (lost.start if lost else positions.stop) + 1 if is_last else 0
        states = answers.states(self._prompt(transfer.request))[:valid] + [_NOT_LOADED] * (positions.stop + 1)
        blocks: set[int] = set()
        for group, layer in self.layers[rank // self._tp]:
            layer.load(transfer.tables[group], positions, states)
            blocks |= layer.blocks(transfer.tables[group], lost)
        if blocks and rank in {each % self._ranks for each in load.fails_on}:
            self.failed.append(transfer.request)
            if load.names_request and NAMES_FAILED_REQUESTS and not load.sync:
                reports.failed.add(transfer.request.request_id)
            else:
                reports.invalid_blocks |= blocks

    def _check_hand_off(self, transfer: OpenTransfer, layers: list[tuple[int, Any]]) -> None:
        request = transfer.request
        # A window has moved on by the time that a request of several tokens ends.
        end = max(request.num_tokens, request.num_computed_tokens)
        for group, layer in layers:
            if complaint := layer.lacks(transfer.tables[group], self._prompt(request), end):
                raise Fault(f"request {request.request_id} handed off {complaint}")


@dataclass
class _Orders(base.KVConnectorMetadata):
    identities: list[int]


class PeerConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Whoever builds it sets `peer`, `child` and `rank`. Until then, no request has a transfer."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.peer, self.child, self.rank = Peer([], 1), 0, 0
        self._ordered: list[OpenTransfer] = []
        self._offered = range(0)
        self._admitted: WeakSet[Any] = WeakSet()
        self._has_pulled: WeakSet[Any] = WeakSet()
        self._reports = _Reports()

    def _script(self, request: Any) -> Transfers:
        return self.peer.scripts.get(request.request_id, NO_TRANSFERS)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        load = self._script(request).load
        if load is None or load.child != self.child or (request in self._admitted and not load.again):
            return 0, False
        self._offered = range(num_computed_tokens, min(load.tokens, request.num_prompt_tokens - load.sync))
        return len(self._offered), bool(self._offered) and not load.sync

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._admitted.add(request)
        if num_external_tokens and (load := self._script(request).load):
            if load.heals and request in self.peer.failed:
                load = replace(load, fails_on=())
            self._order(request, load, tables=blocks.get_block_ids(), positions=self._offered)
        else:
            self._pull_nothing(request)

    def request_finished_all_groups(self, request: Any, block_ids: Tables) -> tuple[bool, None]:
        self._pull_nothing(request)
        is_whole = request.status not in (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)
        own = [save for save in self._script(request).saves if save.child == self.child]
        saves = [save for save in own if is_whole or not save.hands_off]
        for save in saves:
            started = self.peer.tick if save.eager else None
            self._order(request, save, tables=list(map(list, block_ids)), started=started)
        return bool(saves), None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def _pull_nothing(self, request: Any) -> None:
        if self._script(request).empty_pull == self.child and request not in self._has_pulled:
            self._order(request, Load(0, self.child, ticks=(1, 2)))

    def _order(self, request: Any, script: Load | Save, **details: Any) -> None:
        if isinstance(script, Load):
            self._has_pulled.add(request)
        self._ordered.append(self.peer.order(request, script, **details))

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        ordered, self._ordered = self._ordered, []
        return _Orders([id(each) for each in ordered if each.started is None])

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        for each in self.peer.open:
            if each.started is None and id(each) in self._get_connector_metadata().identities:
                each.started = self.peer.tick
        self._reports = _Reports()
        self.peer.poll(self.rank, self.child, self._reports)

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
