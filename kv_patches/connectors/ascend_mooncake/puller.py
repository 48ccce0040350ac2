"""Starts the transfers of one decode rank: by the plan, by the stock code, or as a refusal.

A refused request ends as a load error on every rank, and its prefill server is released.
"""

import functools
from collections.abc import Callable
from enum import Enum

from kv_patches.connectors.ascend_mooncake import flat_thread, grouped_thread, groups, params, releases
from kv_patches.connectors.ascend_mooncake.prefill_server import PrefillServer
from kv_patches.connectors.ascend_mooncake.protocols import ConnectorWorker, ReqMeta, StepMetadata
from kv_patches.connectors.ascend_mooncake.tasks import DestinationRows
from kv_patches.dcp.layout import Kind, Layout, Pair, Unservable
from kv_patches.runtime import Inner, logger, state_of, wrap
from kv_patches.transfer import load_failures
from kv_patches.transfer.handoff.check import BLOCKS
from kv_patches.transfer.handoff.fields import BLOCK_TABLES
from kv_patches.transfer.refusals import REFUSED


class Scope(Enum):
    DCP = "DCP on either side"
    NO_DCP = "DCP on neither side"


SCOPES: set[Scope] = set()
"""Those whose patch is on."""
_prefill = Layout()
"""How a prefill server of this build numbers its ranks."""
_PLANNING_ERRORS = (AssertionError, ArithmeticError, LookupError, NotImplementedError, TypeError, ValueError)


class Puller:
    def __init__(self, worker: ConnectorWorker) -> None:
        self._decode = Layout(worker.tp_size, worker.dcp_size, 1, worker.pcp_size, worker.block_size)
        self._configured = _prefill._replace(
            tp=worker._prefill_tp_size, pp=worker._prefill_pp_size, block_size=worker.block_size
        )
        self._warned: set[str] = set()
        tasks = (flat_thread.FlatTasks if releases.has_flat_thread(worker) else grouped_thread.GroupedTasks)(
            worker
        )
        self._worker, self._tasks = worker, tasks
        try:
            tasks.read_caches()
        except groups.UnknownCache as cache:
            self._warn_once(f"the planner has no rule for {cache}, so the stock code plans its transfers")
        self._groups = tasks.groups
        self._server = functools.lru_cache(maxsize=1024, typed=True)(self._new_server)

    def start_up(self) -> None:
        """Raises if the prefill server that the configuration describes cannot feed this one."""
        if not self._groups or self._decode.pcp > 1:
            return
        pair = Pair(self._configured, self._decode, self._groups)
        if self._is_left_to_stock(pair):
            return
        if reason := self._objection(pair):
            raise Unservable(
                f"kv-patches: cannot transfer KV from {self._configured} to {self._decode}: {reason}. "
                "Change either side's sizes; `kv-patches plan` tries a pair without a server."
            )

    def start(self, request_id: str, meta: ReqMeta) -> bool:
        """Queues the request's tasks, or refuses it. False if the request is for the stock code."""
        meta = self._tasks.read_request(meta)
        try:
            try:
                server = self._server(*params.of_server(meta))
            except TypeError:
                # A list where a number or a name belongs cannot be looked up. The checks name it.
                server = self._new_server(*params.of_server(meta))
            params.require("remote_request_id", meta.remote_request_id)
            if server is None or not server.has_block_sizes(releases.prefill_block_sizes(meta)):
                params.nodes(meta)
                if meta.num_external_tokens > 0:
                    params.require(BLOCKS, meta.remote_block_ids, BLOCK_TABLES)
                return False
            server.pull(request_id, meta, {} if meta.num_external_tokens > 0 else self._unawaited(request_id))
        except Unservable as reason:
            self._refuse(request_id, meta, str(reason))
        return True

    def _new_server(self, *server: object) -> PrefillServer | None:
        prefill = params.prefill_layout(self._configured, *server)
        scope = Scope.DCP if prefill.dcp > 1 or self._decode.dcp > 1 else Scope.NO_DCP
        if not self._groups and scope in SCOPES and prefill.along_tp and prefill.dcp > prefill.pcp > 1:
            raise Unservable(
                f"the stock planner misnumbers the ranks of {prefill}. Give it as much DCP as PCP"
            )
        if not self._groups or scope not in SCOPES:
            return None
        if not releases.dcp_spans_pcp(self._worker) and (prefill.pcp > 1 or self._decode.pcp > 1):
            self._warn_once("on this release, the stock code plans transfers with PCP, unchanged")
            return None
        pair = Pair(prefill, self._decode, self._groups)
        return None if self._is_left_to_stock(pair) else PrefillServer(self._worker, self._tasks, pair)

    def _objection(self, pair: Pair) -> str | None:
        try:
            self._tasks.check_pair(pair)
        except Unservable as reason:
            return str(reason)
        return None

    def _is_left_to_stock(self, pair: Pair) -> bool:
        """Whether no plan is safe on this thread, or only layers with other KV heads cannot be planned.

        Those may be a draft model's, whose KV does not decide an answer, so stock may serve this pair.
        """
        attention = [group for group in pair.groups if group.kind in (Kind.ATTENTION, Kind.UNSHARDED)]
        joins_heads = pair.decode.tp < min(
            pair.prefill.tp, max((each.heads for each in attention), default=1)
        )
        if joins_heads and not self._tasks.can_join_heads():
            self._warn_once("on this release, the stock code plans transfers that join KV heads")
            return True
        others = [group for group in attention if group.heads != attention[0].heads]
        if not others or (reason := self._objection(pair)) is None:
            return False
        if self._objection(
            pair._replace(groups=tuple(group for group in pair.groups if group not in others))
        ):
            return False
        self._warn_once(f"the stock code plans transfers from {pair.prefill}, since {reason}")
        return True

    def _unawaited(self, request_id: str) -> dict[str, bool]:
        """Keeps a task's end from being reported: the scheduler asserts on a load that it does not await."""
        self._worker.kv_recv_thread.task_tracker.reqs_to_process.discard(request_id)
        return releases.unawaited_task_options(self._worker)

    def refuse(self, request_id: str, meta: ReqMeta, reason: str) -> None:
        self._refuse(request_id, self._tasks.read_request(meta), reason)

    def _refuse(self, request_id: str, meta: ReqMeta, reason: str) -> None:
        worker, thread = self._worker, self._worker.kv_recv_thread
        logger.error("kv-patches: refused the KV transfer of request %r: %s", request_id, reason)
        if worker.tp_rank == 0:
            REFUSED.record("%s", reason)
        if meta.num_external_tokens > 0:
            load_failures.report(worker, request_id, meta.local_block_ids)
            thread.task_tracker.update_done_task_count(request_id)

        unawaited = self._unawaited(request_id)
        ports = params.ports_to_release(meta, self._configured)
        mine = sorted(ports)[worker.tp_rank :: worker.tp_size]
        nothing = DestinationRows([[]])
        nothing.new_blocks = ()
        for port in mine:
            task = {
                # Under its own id, the thread would report the request's load a second time.
                "request_id": f"{request_id} (release)",
                "remote_request_id": meta.remote_request_id,
                "local_block_ids": nothing,
                "remote_block_ids": ([],),
                "group_pulls": [],
                "remote_engine_id": "",
                "remote_host": ports[port],
                "remote_handshake_port": port,
                "all_task_done": port == mine[-1],
                **unawaited,
            }
            self._tasks.queue(task)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and self._worker.tp_rank == self._worker.pcp_rank == 0:
            self._warned.add(message)
            logger.warning("kv-patches: %s", message)


def number_along_tp() -> None:
    global _prefill
    _prefill = Layout(along_tp=True)


def _puller(worker: ConnectorWorker) -> Puller | None:
    return None if worker.kv_recv_thread is None or releases.is_another_connector(worker) else Puller(worker)


def start_up(register: Inner[None], worker: ConnectorWorker) -> None:
    register()
    if puller := state_of(worker, _puller):
        puller.start_up()


def start_loads(start: Inner[None], worker: ConnectorWorker, metadata: StepMetadata) -> None:
    if not metadata.requests or (puller := state_of(worker, _puller)) is None:
        return start(metadata)
    start(_replace(metadata, requests={}))
    for request_id, meta in metadata.requests.items():
        if releases.is_virtual(meta) or not puller.start(request_id, meta):
            alone = _replace(metadata, requests={request_id: meta}, reqs_in_batch=set(), requests_to_send={})
            try:
                _queue_all_or_none(worker, functools.partial(start, alone))
            except _PLANNING_ERRORS as error:
                puller.refuse(request_id, meta, f"the stock planner cannot serve its layout: {error!r}")
    return None


def _queue_all_or_none(worker: ConnectorWorker, plan: Callable[[], None]) -> None:
    """A refused request's blocks are freed at once, so no task of a plan that fails halfway may run."""
    planned: list[Callable[[], None]] = []

    def hold(add: Inner[None], *args: object, **kwargs: object) -> None:
        planned.append(functools.partial(add, *args, **kwargs))

    with wrap(worker.kv_recv_thread, "add_request", hold):
        plan()
    for add in planned:
        add()


def _replace(metadata: StepMetadata, **changes: object) -> StepMetadata:
    """`copy.copy` would take a third as long as planning a short prompt."""
    other = object.__new__(type(metadata))
    other.__dict__ = metadata.__dict__ | changes
    return other
