"""The receiving thread from vllm-ascend 0.23: a task has rows for each cache group, and tasks run at once."""

import importlib
from typing import Any

from kv_patches.connectors.ascend_mooncake import groups, releases
from kv_patches.connectors.ascend_mooncake.protocols import (
    BlockIds,
    ConnectorWorker,
    QueuedTask,
    ReceivingThread,
    TransferGroups,
)
from kv_patches.connectors.ascend_mooncake.tasks import (
    REPLICATE_K,
    DestinationRows,
    RowCopy,
    TaskContents,
    TaskMaker,
    ThreadNotes,
)
from kv_patches.dcp import planner
from kv_patches.dcp.layout import Kind, Pair, Unservable
from kv_patches.dcp.routes import Part
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer import load_failures
from kv_patches.transfer.refusals import REFUSED


class GroupedTasks(TaskMaker):
    def __init__(self, worker: ConnectorWorker) -> None:
        super().__init__(worker)
        self._group_pull = importlib.import_module(releases.MODULE).GroupPull
        self._slot_for_each_group = releases.has_slot_for_each_group(worker)
        self._joins_heads_last = releases.joins_heads_last(worker.kv_recv_thread)
        self._indexer_host: int | None = None
        """The transfer group whose layers have the indexer among their own tensors."""
        self.slots = max(len(worker.kv_group2layeridx), len(worker.kv_cache_config.kv_cache_groups))
        self.fills_blocks = worker.kv_cache_config.needs_kv_cache_zeroing

    def read_caches(self) -> None:
        worker, thread = self._worker, self._worker.kv_recv_thread
        found = groups.describe(worker)
        shapes = {(group.table, group.kernel_size) for group in found}
        if not self._slot_for_each_group and len(shapes) > len(dict(shapes)):
            raise groups.UnknownCache("a cache group with two kernel block sizes")
        if worker.use_sparse and releases.indexer_is_in_attention_layers():
            self._indexer_host, indexer = groups.indexer_in_attention_layers(worker, found)
            found += (indexer,)
            self._read_indexer_apart()
        self.groups = found
        self.padded_indexer = any(
            worker.block_stride_per_addr[layers[0]] != worker.block_len_per_addr[layers[0]]
            for index, (_, layers) in worker.kv_group2layeridx.items()
            if index == self._indexer_host or found[index].kind is Kind.INDEXER
        )
        for group in found:
            if group.kind is Kind.ATTENTION and group.kernel_size != worker.block_size:
                # The thread's plain reformat takes rows for whole blocks. Its hybrid one asks the tensor.
                thread.block_size = group.kernel_size
                thread.is_hma_required |= group.heads > 1

    def _read_indexer_apart(self) -> None:
        """The thread gives the indexer rows of its own only under DCP, and knows it by a scale above 1."""
        worker, thread = self._worker, self._worker.kv_recv_thread
        thread.block_size_scale = [[1] * len(scales) for scales in worker.block_size_scale]
        for layer, tensor in groups.indexer_tensors(worker):
            thread.block_size_scale[layer][tensor] = 2
        if not thread.enable_sfa_dcp_replicated_indexer:
            thread.enable_sfa_dcp_replicated_indexer = True
            state_of(thread, ThreadNotes).splits_indexer = True

    def check_pair(self, pair: Pair) -> None:
        pair.check()
        has_state = any(group.kind is Kind.STATE for group in pair.groups)
        if has_state and pair.prefill.tp != pair.decode.tp and not releases.can_split_state(self._worker):
            raise Unservable("this vllm-ascend moves this model's Mamba state only between equal TP sizes")

    def can_join_heads(self) -> bool:
        return self._joins_heads_last

    def _make_contents(self, pair: Pair, stage: int, parts: tuple[Part, ...]) -> TaskContents:
        copies: dict[int, RowCopy] = {}
        pulls: dict[int, object] = {}
        for part in parts:
            index, shard, offset, count = part
            group, transfer_group = pair.groups[index], index
            if group.kind is Kind.INDEXER and self._indexer_host is not None:
                slot, transfer_group = REPLICATE_K, self._indexer_host
            elif self._slot_for_each_group:
                slot = index
            elif group.kind is Kind.INDEXER and pair.prefill.dcp > 1:
                # It shares its slot with attention, of which this rank has only a shard.
                slot = REPLICATE_K
            else:
                slot = group.table
            series = planner.lanes(pair, self._rank, part)
            copies.setdefault(slot, RowCopy(slot, (index, shard), group.table, series))
            # The thread puts a block's heads in order once, for the pull that is marked as the last.
            is_last = offset == count - 1
            pulls[transfer_group] = self._group_pull(transfer_group, offset, count, stage, is_last)
        return TaskContents(list(copies.values()), list(pulls.values()))

    def queue(self, task: dict[str, Any]) -> None:
        if not self._joins_heads_last:
            task.pop("shard_idx", None)
        self._worker.kv_recv_thread.add_request(**task)


def name_state_groups(describe: Inner[TransferGroups], worker: ConnectorWorker) -> TransferGroups:
    """0.35 hands its connector a subclass of MambaSpec, which the connector then looks for by name."""
    groups = describe()
    for described, _ in () if releases.is_another_connector(worker) else groups.values():
        if described["kv_cache_spec_type"] == "LegacyMambaSpec":
            described["kv_cache_spec_type"] = "MambaSpec"
    return groups


def check_rows(read: Inner[None], thread: ReceivingThread, req_meta: QueuedTask) -> None:
    rows = req_meta["local_block_ids"]
    if isinstance(rows, DestinationRows) and any(rows):
        try:
            _check_prefill_rows(thread, req_meta, rows.pair)
        except Unservable as reason:
            if thread.tp_rank == 0 and not req_meta.get("shard_idx"):
                REFUSED.record("%s", reason)
            raise
    elif not isinstance(rows, DestinationRows) and state_of(thread, ThreadNotes).splits_indexer:
        # The stock planner, on a server without DCP, counts on the indexer's being read with attention.
        req_meta["local_block_ids_replicate_k"] = rows
        req_meta["remote_block_ids_replicate_k"] = req_meta["remote_block_ids"]
    read(req_meta)


def fail(inner: Inner[None], thread: ReceivingThread, request_id: str, local_block_ids: BlockIds) -> None:
    """Stock reports the task's first list of rows, which can be empty or name another request's blocks."""
    if isinstance(local_block_ids, DestinationRows):
        blocks = {block for table in local_block_ids.new_blocks for block in table}
        local_block_ids = (sorted(blocks - {load_failures.NULL_BLOCK}),)
    inner(request_id, local_block_ids)


def _check_prefill_rows(thread: ReceivingThread, task: QueuedTask, pair: Pair) -> None:
    """Raises `Unservable` if the handshake shows rows of another size than the plan counts on."""
    engine_id, port = task["remote_engine_id"], task["remote_handshake_port"]
    with thread.remote_metadata_lock:
        known = port in thread.kv_caches_base_addr.get(engine_id, ())
    if not known:
        thread._get_remote_metadata(task["remote_host"], port)
    with thread.remote_metadata_lock:
        if port not in thread.remote_block_size_scale.get(engine_id, ()):
            raise Unservable(f"the server on port {port} is not the engine {engine_id!r}")
        scales = thread.remote_block_size_scale[engine_id][port]
        strides = thread.remote_block_stride_per_addr[engine_id][port]

    for pull in task["group_pulls"]:
        group, (_, layers) = pair.groups[pull.group_id], thread.kv_group2layeridx[pull.group_id]
        layer = next((layer for layer in layers if layer < len(scales) and scales[layer]), None)
        if layer is None or group.kind is Kind.STATE:
            continue
        expected = group.rows_per_entry(pair.prefill)
        # A tensor with spare blocks has a higher scale too, so the row's size must also be off.
        same_size = strides[layer][0] * pull.num_group_pulls == thread.block_stride_per_addr[layer][0]
        if scales[layer][0] < expected or (scales[layer][0] > expected and not same_size):
            raise Unservable(
                f"the prefill side ({pair.prefill}, block size {pair.prefill.block_size}) keeps a block of "
                f"{group.kind.value} in {scales[layer][0]} kernel blocks, where the decode side's kernel "
                f"block size ({group.kernel_size}) needs {expected}"
            )
