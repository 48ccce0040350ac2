"""A prefill server, as one decode rank pulls from it.

What follows from its layout and addresses is worked out once, which leaves little to do for each request.
"""

from collections.abc import Mapping

from kv_patches.connectors.ascend_mooncake import holders, params
from kv_patches.connectors.ascend_mooncake.protocols import ConnectorWorker, ReqMeta
from kv_patches.connectors.ascend_mooncake.tasks import REPLICATE_K, DestinationRows, TaskMaker
from kv_patches.dcp import planner
from kv_patches.dcp.layout import Kind, Pair, Unservable
from kv_patches.dcp.planner import Transfer
from kv_patches.transfer.handoff.check import BLOCKS
from kv_patches.transfer.handoff.fields import BLOCK_TABLES


class PrefillServer:
    def __init__(self, worker: ConnectorWorker, tasks: TaskMaker, pair: Pair) -> None:
        """Raises `Unservable` for a pair that cannot work."""
        self.pair = pair
        self._worker, self._tasks = worker, tasks
        self._route = holders.router(worker, tasks, pair)
        self._needs = planner.needs(pair)
        self._spans = {
            group.table: group.tokens_per_entry(pair.decode)
            for group in pair.groups
            if group.kind is not Kind.STATE
        }
        # A proxy may add the first output token to the prompt. Without state, its KV is computed here anyway.
        self._spare_tokens = 0 if any(group.kind is Kind.STATE for group in pair.groups) else 1
        self._mapping: object = None
        self._nodes: list[tuple[str, str]] = []

    def has_block_sizes(self, sizes: object) -> bool:
        """Whether the block sizes that a request names for its cache groups are this server's."""
        size = [self.pair.prefill.block_size]
        return not isinstance(sizes, list) or all(sizes[table : table + 1] == size for table in self._spans)

    def pull(self, request_id: str, meta: ReqMeta, options: Mapping[str, bool]) -> None:
        """Queues all of the request's tasks, or raises `Unservable` and queues none."""
        if not self._nodes or meta.remote_multi_nodes_meta_mapping != self._mapping:
            self._locate(meta)
        transfer, tasks = self._transfer(meta), self._route(meta.remote_request_id)
        whole = self._whole_blocks(transfer, meta) if self._tasks.fills_blocks else {}
        # Stages and head slices read the same rows.
        found: dict[tuple[int, int], tuple[list[int], list[int]]] = {}
        for index, (rank, signals, (copies, group_pulls)) in enumerate(tasks):
            remote: list[list[int]] = [[]] * self._tasks.slots
            local = remote.copy()
            remote_k = local_k = None
            for slot, key, table, series in copies:
                if (rows := found.get(key)) is None:
                    rows = found[key] = planner.rows(whole.get(table, transfer), table, series)
                if slot != REPLICATE_K:
                    remote[slot], local[slot] = rows
                else:
                    # The thread merges ascending rows of these lists even if there is padding between them.
                    step = -1 if self._tasks.padded_indexer else 1
                    remote_k, local_k = (rows[0][::step],), (rows[1][::step],)
            destination = DestinationRows(local)
            destination.pair, destination.new_blocks = self.pair, meta.local_block_ids
            port, (host, engine_id) = meta.remote_port + rank, self._nodes[rank]
            task = {
                "request_id": request_id,
                "remote_request_id": meta.remote_request_id,
                "local_block_ids": destination,
                "remote_block_ids": tuple(remote),
                "group_pulls": group_pulls,
                "remote_engine_id": engine_id,
                "remote_host": host,
                "remote_handshake_port": port,
                "remote_block_size": meta.remote_block_size,
                # A rank that is given no count waits for one signal.
                "remote_port_send_num": {port: {"num": signals, "host": host}} if signals > 1 else None,
                "num_computed_tokens": transfer.start,
                "all_task_done": index == len(tasks) - 1,
                "shard_idx": index,
                "local_block_ids_replicate_k": local_k,
                "remote_block_ids_replicate_k": remote_k,
                **options,
            }
            self._tasks.queue(task)

    def _locate(self, meta: ReqMeta) -> None:
        """The engine's own lookup assumes one kv_port on both sides, so it comes second."""
        named, mapping = params.nodes(meta), meta.remote_multi_nodes_meta_mapping
        default = meta.remote_host, meta.remote_engine_id
        self._nodes = [
            named.get(port)
            or self._worker._get_remote_host_info_by_port(meta.remote_port, port, *default, mapping or {})
            for port in range(meta.remote_port, meta.remote_port + self.pair.prefill.size)
        ]
        self._mapping = mapping

    def _transfer(self, meta: ReqMeta) -> Transfer:
        if meta.num_external_tokens <= 0:
            return Transfer(0, 0, (), ())
        params.require(BLOCKS, meta.remote_block_ids, BLOCK_TABLES)
        self._tasks.check_request(meta)
        start, end = meta.num_computed_tokens, meta.num_computed_tokens + meta.num_external_tokens
        new, full = meta.local_block_ids, meta.local_full_block_ids
        tables = list(new)
        for table, span in self._spans.items():
            # Blocks before the new ones are shared with other requests, and are never written.
            shared = len(full[table]) - len(new[table]) if full else meta.num_computed_tokens // span
            if shared:
                tables[table] = full[table] if full else [0] * shared + list(new[table])
                start = max(start, shared * span)

        blocks = meta.num_prompt_blocks
        if type(blocks) is int and 0 < (computed := blocks * self.pair.prefill.block_size) < end:
            if computed < end - self._spare_tokens:
                raise Unservable(f"{end} tokens are wanted, and the prefill side has at most {computed}")
            end = computed
        transfer = Transfer(start, end, meta.remote_block_ids, tables)
        planner.check_tables(self._needs, transfer)
        return transfer

    def _whole_blocks(self, transfer: Transfer, meta: ReqMeta) -> dict[int, Transfer]:
        """For each attention table, `transfer` widened to every row of the request's new blocks.

        The scheduler zeroes a hybrid model's new blocks, in which old Mamba state can read as NaN, but not
        those of a load. Rows past the prompt get those of the prefill side, which has zeroed them. Where it
        has no such rows, they get its last block again: attention masks them, and they need only be finite.
        """
        if meta.num_external_tokens <= 0:
            return {}
        widened = {}
        for group in self.pair.groups:
            if group.kind is Kind.STATE or group.table in widened:
                continue
            table, span = group.table, self._spans[group.table]
            entries = -(-(meta.num_computed_tokens + meta.num_external_tokens) // span)
            end = min(entries, len(transfer.decode_tables[table])) * span
            start = (len(transfer.decode_tables[table]) - len(meta.local_block_ids[table])) * span
            sources = list(transfer.prefill_tables)
            missing = -(-end // group.tokens_per_entry(self.pair.prefill)) - len(sources[table])
            if missing > 0:
                sources[table] = [*sources[table], *[sources[table][-1]] * missing]
            widened[table] = Transfer(start, end, sources, transfer.decode_tables)
        return widened
