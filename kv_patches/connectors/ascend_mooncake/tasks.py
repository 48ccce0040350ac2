"""Puts a decode rank's visits in the terms of the connector's receiving thread: one task for each."""

import functools
from types import ModuleType
from typing import NamedTuple

from kv_patches.connectors.ascend_mooncake.protocols import (
    BlockIds,
    ConnectorWorker,
    GroupPull,
    QueuedTask,
    ReceivingThread,
)
from kv_patches.dcp import planner, routes
from kv_patches.dcp.blocks import BlockSeries
from kv_patches.dcp.layout import Group, Kind, Pair, Unservable
from kv_patches.dcp.routes import Holders, Part

REPLICATE_K = -1
"""In place of a slot: the rows go in the task's `*_replicate_k` lists."""


class RowCopy(NamedTuple):
    slot: int
    """Which of the task's lists of rows it fills."""
    key: tuple[int, int]
    """Its group and prefill shard, which decide its rows."""
    table: int
    series: list[BlockSeries]


class TaskContents(NamedTuple):
    """What a task has in common with every task for the same parts on the same stage."""

    copies: list[RowCopy]
    group_pulls: list[GroupPull]


Task = tuple[int, int, TaskContents]
"""The prefill rank, the number of done signals that it waits for, and what is read from it."""


class DestinationRows(tuple[list[int], ...]):
    """A task's destination rows. The receiving thread hands them back when it reads and when it fails."""

    pair: Pair
    new_blocks: BlockIds
    """The request's own block ids, which are what the scheduler knows."""


class TaskMaker:
    """Makes the tasks of one decode rank, and remembers those of recent layouts."""

    def __init__(self, module: ModuleType, worker: ConnectorWorker, groups: tuple[Group, ...]) -> None:
        self._group_pull = module.GroupPull
        self._rank = worker.tp_rank
        self._slot_for_each_group = module.transfer_groups_need_independent_block_ids(
            worker.kv_group2layeridx, worker.block_size_scale
        )
        self.slots = max(len(worker.kv_group2layeridx), len(worker.kv_cache_config.kv_cache_groups))
        self.padded_indexer = any(
            worker.block_stride_per_addr[layers[0]] != worker.block_len_per_addr[layers[0]]
            for group, (_, layers) in zip(groups, worker.kv_group2layeridx.values(), strict=False)
            if group.kind is Kind.INDEXER
        )
        self.of = functools.lru_cache(maxsize=512)(self._tasks)
        self._contents = functools.lru_cache(maxsize=512)(self._make_contents)

    def _tasks(self, pair: Pair, holders: Holders | None, spread: int) -> list[Task]:
        return [
            (rank, signals, self._contents(pair, stage, parts))
            for rank, stage, parts, signals in routes.visits(pair, self._rank, holders, spread)
        ]

    def _make_contents(self, pair: Pair, stage: int, parts: tuple[Part, ...]) -> TaskContents:
        copies: dict[int, RowCopy] = {}
        for part in parts:
            group = pair.groups[part.group]
            if self._slot_for_each_group:
                slot = part.group
            elif group.kind is Kind.INDEXER and pair.prefill.dcp > 1:
                # It shares its slot with attention, of which this rank has only a shard.
                slot = REPLICATE_K
            else:
                slot = group.table
            copies.setdefault(
                slot,
                RowCopy(slot, (part.group, part.shard), group.table, planner.lanes(pair, self._rank, part)),
            )
        # The thread puts a block's heads in order once, for the pull that is marked as the last.
        pulls = [
            self._group_pull(group, offset, count, stage, offset == count - 1)
            for group, _, offset, count in parts
        ]
        return TaskContents(list(copies.values()), pulls)


def check_prefill_rows(thread: ReceivingThread, task: QueuedTask, pair: Pair) -> None:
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
