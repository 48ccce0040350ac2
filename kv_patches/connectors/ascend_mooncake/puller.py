"""Starts the transfers of one decode rank: by the plan, by the stock code, or as a refusal.

A refused request ends as a load error on every rank, and its prefill server is released.
"""

import functools
from collections.abc import Collection
from enum import Enum
from types import ModuleType
from typing import Any

from kv_patches.connectors.ascend_mooncake import groups, params
from kv_patches.connectors.ascend_mooncake.prefill_server import Source
from kv_patches.connectors.ascend_mooncake.tasks import Tasks
from kv_patches.connectors.refusals import REFUSED
from kv_patches.dcp.layout import Group, Kind, Layout, Pair, Unservable
from kv_patches.runtime import logger


class Scope(Enum):
    DCP = "DCP on either side"
    NO_DCP = "DCP on neither side"


class Puller:
    def __init__(self, module: ModuleType, worker: Any, scopes: Collection[Scope]) -> None:
        self._worker = worker
        self._scopes = scopes
        self._decode = Layout(worker.tp_size, worker.dcp_size, 1, worker.pcp_size, worker.block_size)
        self._configured = Layout(worker._prefill_tp_size, 1, worker._prefill_pp_size, 1, worker.block_size)
        self._warned: set[str] = set()
        # From 0.28 PCP ranks are replicas, which DCP spans. Before, the connector shards over them.
        self._dcp_spans_pcp = hasattr(worker, "_get_selected_pcp_rank")
        # From 0.35 the thread reports a failure with the completion, and knows tasks that nobody awaits.
        self._reports_results = hasattr(worker, "get_transfer_results")
        self._names_block_sizes = hasattr(module.ReqMeta, "remote_group_page_tokens")
        self._groups: tuple[Group, ...] = ()
        try:
            self._groups = groups.describe(worker)
        except groups.UnknownCache as cache:
            self._warn_once(f"the planner has no rule for {cache}, so the stock code plans its transfers")
        self._tasks = Tasks(module, worker, self._groups)
        self._source = functools.lru_cache(maxsize=1024, typed=True)(self._new_source)

    def start_up(self) -> None:
        """Raises if the prefill server that the configuration describes cannot feed this one."""
        if not self._groups or self._decode.pcp > 1:
            return
        try:
            Pair(self._configured, self._decode, self._groups).check()
        except Unservable as reason:
            raise Unservable(
                f"kv-patches: cannot transfer KV from {self._configured} to {self._decode}: {reason}. "
                "Change either side's sizes; `kv-patches plan` tries a pair without a server."
            ) from None
        thread = self._worker.kv_recv_thread
        for group in self._groups:
            if group.kind is Kind.ATTENTION and group.kernel_size != self._decode.block_size:
                # The thread's plain reformat takes rows for whole blocks. Its hybrid one asks the tensor.
                thread.block_size = group.kernel_size
                thread.is_hma_required |= group.heads > 1

    def start(self, request_id: str, meta: Any) -> bool:
        """Queues the request's tasks, or refuses it. False if the request is for the stock code."""
        try:
            try:
                source = self._source(*params.of_server(meta))
            except TypeError:
                # A list where a number or a name belongs cannot be looked up. The checks name it.
                source = self._new_source(*params.of_server(meta))
            if type(meta.remote_request_id) is not str:
                raise params.malformed("remote_request_id", meta.remote_request_id, "a string")
            if source is None or (
                self._names_block_sizes and not source.has_block_sizes(meta.remote_group_page_tokens)
            ):
                params.nodes(meta)
                if meta.num_external_tokens > 0:
                    params.check_block_ids(meta.remote_block_ids)
                return False
            if meta.num_external_tokens > 0:
                source.pull(request_id, meta)
            else:
                source.pull(request_id, meta, **self._unawaited(request_id))
        except Unservable as reason:
            self.refuse(request_id, meta, str(reason))
        return True

    def _new_source(self, *server: Any) -> Source | None:
        prefill = params.prefill_layout(self._configured, *server)
        scope = Scope.DCP if prefill.dcp > 1 or self._decode.dcp > 1 else Scope.NO_DCP
        if not self._groups or scope not in self._scopes:
            return None
        if not self._dcp_spans_pcp and (prefill.pcp > 1 or self._decode.pcp > 1):
            self._warn_once("on this release, the stock code plans transfers with PCP, unchanged")
            return None
        return Source(self._worker, self._tasks, Pair(prefill, self._decode, self._groups))

    def _unawaited(self, request_id: str) -> dict[str, bool]:
        """Keeps a task's end from being reported: the scheduler asserts on a load that it does not await."""
        self._worker.kv_recv_thread.task_tracker.reqs_to_process.discard(request_id)
        return {"awaiting_kvs": False} if self._reports_results else {}

    def refuse(self, request_id: str, meta: Any, reason: str) -> None:
        worker, thread = self._worker, self._worker.kv_recv_thread
        logger.error("kv-patches: refused the KV transfer of request %r: %s", request_id, reason)
        if worker.tp_rank == 0:
            REFUSED.record("%s", reason)
        if meta.num_external_tokens > 0:
            thread._mark_failed_recv_request(request_id, ([b for new in meta.local_block_ids for b in new],))
            thread.task_tracker.update_done_task_count(request_id)
            if not self._reports_results:
                thread._clear_failed_recv_request(request_id)

        unawaited = self._unawaited(request_id)
        ports = params.ports_to_release(meta, self._configured)
        mine = sorted(ports)[worker.tp_rank :: worker.tp_size]
        for port in mine:
            thread.add_request(
                # The request has ended for the thread, which would otherwise mark it as failed again.
                request_id=f"{request_id} (release)",
                remote_request_id=meta.remote_request_id,
                local_block_ids=([],),
                remote_block_ids=([],),
                group_pulls=[],
                remote_engine_id="",
                remote_host=ports[port],
                remote_handshake_port=port,
                all_task_done=port == mine[-1],
                **unawaited,
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and self._worker.tp_rank == self._worker.pcp_rank == 0:
            self._warned.add(message)
            logger.warning("kv-patches: %s", message)
