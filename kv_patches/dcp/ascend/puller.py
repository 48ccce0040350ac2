"""Starts the transfers of one decode rank: by the plan, by the stock code, or as a refusal.

A refused request ends as a load error on every rank, and its prefill server is released.
"""

import zlib
from collections.abc import Callable, Collection
from enum import Enum
from types import ModuleType
from typing import Any

from kv_patches.dcp import planner
from kv_patches.dcp.ascend import groups, params
from kv_patches.dcp.ascend.tasks import REPLICATE_K, Rows, Task, Tasks
from kv_patches.dcp.interventions import REFUSED, REPLANNED
from kv_patches.dcp.layout import Group, Kind, Layout, Pair, Unservable
from kv_patches.dcp.planner import Transfer
from kv_patches.dcp.routes import Holders
from kv_patches.runtime import logger


class Scope(Enum):
    DCP = "DCP on either side"
    NO_DCP = "DCP on neither side"


class Puller:
    def __init__(self, module: ModuleType, worker: Any, scopes: Collection[Scope]) -> None:
        self._worker = worker
        self._scopes = scopes
        self._tasks = Tasks(module, worker)
        self._decode = Layout(worker.tp_size, worker.dcp_size, 1, worker.pcp_size, worker.block_size)
        self._configured = Layout(worker._prefill_tp_size, 1, worker._prefill_pp_size, 1, worker.block_size)
        self._warned: set[str] = set()
        # From 0.28 PCP ranks are replicas, which DCP spans. Before, the connector shards over them.
        self._dcp_spans_pcp = hasattr(worker, "_get_selected_pcp_rank")
        # From 0.35 the thread reports a failure with the completion, and knows tasks that nobody awaits.
        self._reports_results = hasattr(worker, "get_transfer_results")
        self._groups: tuple[Group, ...] = ()
        try:
            self._groups = groups.describe(worker)
        except groups.UnknownCache as cache:
            self._warn_once(f"the planner has no rule for {cache}, so the stock code plans its transfers")
        self._has_state = any(group.kind is Kind.STATE for group in self._groups)
        self._padded_indexer = any(
            worker.block_stride_per_addr[layers[0]] != worker.block_len_per_addr[layers[0]]
            for group, (_, layers) in zip(self._groups, worker.kv_group2layeridx.values(), strict=False)
            if group.kind is Kind.INDEXER
        )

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

    def start(self, request_id: str, meta: Any, stock: Callable[[str, Any], None]) -> None:
        try:
            prefill = params.prefill_layout(meta, self._configured)
            nodes = params.nodes(meta)
            if meta.num_external_tokens > 0:
                params.check_block_ids(meta.remote_block_ids)
            if self._plans(prefill, meta):
                pair = Pair(prefill, self._decode, self._groups)
                tasks = self._route(pair, meta.remote_request_id)
                self._enqueue(request_id, meta, pair, tasks, self._transfer(pair, meta), nodes)
                return
        except Unservable as reason:
            self._refuse(request_id, meta, str(reason))
            return
        try:
            stock(request_id, meta)
        except (
            AssertionError,
            ArithmeticError,
            LookupError,
            NotImplementedError,
            TypeError,
            ValueError,
        ) as error:
            self._refuse(
                request_id, meta, f"the stock planner cannot serve {prefill} to {self._decode}: {error!r}"
            )

    def _plans(self, prefill: Layout, meta: Any) -> bool:
        scope = Scope.DCP if prefill.dcp > 1 or self._decode.dcp > 1 else Scope.NO_DCP
        if not self._groups or scope not in self._scopes:
            return False
        if not self._dcp_spans_pcp and (prefill.pcp > 1 or self._decode.pcp > 1):
            self._warn_once("on this release, the stock code plans transfers with PCP, unchanged")
            return False
        # From 0.35, a prefill server can have cache groups with a block size of their own.
        pages = getattr(meta, "remote_group_page_tokens", None)
        return not isinstance(pages, list) or all(
            pages[group.table : group.table + 1] == [prefill.block_size]
            for group in self._groups
            if group.kind is not Kind.STATE
        )

    def _route(self, pair: Pair, remote_id: str) -> list[Task]:
        prefill = pair.prefill
        if prefill.dcp > 1:
            replicas = prefill.stage_size // prefill.dcp
            return self._tasks.of(
                pair, None, zlib.crc32(remote_id.encode()) % replicas if replicas > 1 else 0
            )
        if prefill.tp < pair.decode.tp:
            raise Unservable(f"the prefill TP ({prefill.tp}) is below the decode TP ({pair.decode.tp})")
        # This also checks the layout, which the engine's draw counts on.
        everyone = self._tasks.of(pair, None, 0)
        if prefill.stage_size == self._worker._decode_tp_size:
            return everyone
        return self._tasks.of(pair, self._holders(prefill, remote_id), 0)

    def _holders(self, prefill: Layout, remote_id: str) -> Holders:
        """A prefill server without DCP keeps a request only on ranks that it draws from the request's id."""
        worker = self._worker
        first = worker._get_selected_pcp_rank(remote_id, prefill.pcp) * prefill.tp if prefill.pcp > 1 else 0
        drawn: dict[int, tuple[int, ...]] = {}
        for group in self._groups:
            if group.kind is not Kind.STATE and group.heads not in drawn:
                # Any number of pulls names the same ranks, in the same order.
                shape = (group.heads, prefill.tp, False) if worker._is_hma_required else ()
                try:
                    lists = worker._get_remote_ranks_for_req(remote_id, prefill.tp, *shape)
                except ValueError as error:
                    raise Unservable(f"the engine cannot pick ranks of {prefill}: {error}") from error
                drawn[group.heads] = tuple([first + r for ranks in lists for r in ranks if r < prefill.tp])
        every = tuple(range(first, first + prefill.tp)) if self._has_state else ()
        return tuple([every if group.kind is Kind.STATE else drawn[group.heads] for group in self._groups])

    def _transfer(self, pair: Pair, meta: Any) -> Transfer:
        if meta.num_external_tokens <= 0:
            return Transfer(0, 0, (), ())
        start, end = meta.num_computed_tokens, meta.num_computed_tokens + meta.num_external_tokens
        new, full = meta.local_block_ids, meta.local_full_block_ids
        tables = list(new)
        for group in self._groups:
            if group.kind is not Kind.STATE and group.table < len(new):
                table, span = group.table, group.tokens_per_entry(pair.decode)
                # Blocks before the new ones are shared with other requests, and are never written.
                shared = len(full[table]) - len(new[table]) if full else meta.num_computed_tokens // span
                tables[table] = full[table] if full else [0] * shared + list(new[table])
                start = max(start, shared * span)

        if type(meta.num_prompt_blocks) is int and meta.num_prompt_blocks > 0:
            computed = meta.num_prompt_blocks * pair.prefill.block_size
            # A proxy may add the first output token to the prompt. The decode side computes the last anyway.
            if computed < end - (0 if self._has_state else 1):
                raise Unservable(f"{end} tokens are wanted, and the prefill side has at most {computed}")
            end = min(end, computed)
        transfer = Transfer(start, end, meta.remote_block_ids, tables)
        planner.check_tables(pair, transfer)
        return transfer

    def _enqueue(
        self,
        request_id: str,
        meta: Any,
        pair: Pair,
        tasks: list[Task],
        transfer: Transfer,
        nodes: params.Nodes,
    ) -> None:
        worker = self._worker
        unawaited = {} if meta.num_external_tokens > 0 else self._unawaited(request_id)
        # Stages and head slices read the same rows.
        found: dict[tuple[int, int], tuple[list[int], list[int]]] = {}
        for index, (rank, signals, (copies, group_pulls)) in enumerate(tasks):
            remote: list[list[int]] = [[]] * self._tasks.slots
            local = remote.copy()
            remote_k = local_k = None
            for slot, part, lanes in copies:
                if (rows := found.get(part[:2])) is None:
                    rows = found[part[:2]] = planner.rows(pair, transfer, part, lanes)
                if slot != REPLICATE_K:
                    remote[slot], local[slot] = rows
                else:
                    # The thread merges ascending rows of these lists even if there is padding between them.
                    step = -1 if self._padded_indexer else 1
                    remote_k, local_k = (rows[0][::step],), (rows[1][::step],)
            destination = Rows(local)
            destination.pair, destination.new_blocks = pair, meta.local_block_ids
            port = meta.remote_port + rank
            host, engine_id = nodes.get(port) or self._locate(meta, port)
            worker.kv_recv_thread.add_request(
                request_id=request_id,
                remote_request_id=meta.remote_request_id,
                local_block_ids=destination,
                remote_block_ids=tuple(remote),
                group_pulls=group_pulls,
                remote_engine_id=engine_id,
                remote_host=host,
                remote_handshake_port=port,
                remote_block_size=meta.remote_block_size,
                # A rank that is given no count waits for one signal.
                remote_port_send_num={port: {"num": signals, "host": host}} if signals > 1 else None,
                num_computed_tokens=transfer.start,
                all_task_done=index == len(tasks) - 1,
                shard_idx=index,
                local_block_ids_replicate_k=local_k,
                remote_block_ids_replicate_k=remote_k,
                **unawaited,
            )
        if worker.tp_rank == 0:
            REPLANNED.record("%s to %s", pair.prefill, pair.decode)

    def _locate(self, meta: Any, port: int) -> tuple[str, str]:
        """For a port that the mapping does not name. The engine's lookup assumes one kv_port for both."""
        if not meta.remote_multi_nodes_meta_mapping:
            return meta.remote_host, meta.remote_engine_id
        return self._worker._get_remote_host_info_by_port(
            meta.remote_port,
            port,
            meta.remote_host,
            meta.remote_engine_id,
            meta.remote_multi_nodes_meta_mapping,
        )

    def _unawaited(self, request_id: str) -> dict[str, bool]:
        """Keeps a task's end from being reported: the scheduler asserts on a load that it does not await."""
        self._worker.kv_recv_thread.task_tracker.reqs_to_process.discard(request_id)
        return {"awaiting_kvs": False} if self._reports_results else {}

    def _refuse(self, request_id: str, meta: Any, reason: str) -> None:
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
                request_id=request_id,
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
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("kv-patches: %s", message)
