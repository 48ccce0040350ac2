"""Puts a decode rank's visits in the terms of the connector's receiving thread: one task for each.

That thread has two forms, each with a file: `grouped_thread`, and `flat_thread` up to vllm-ascend 0.20.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from kv_patches.connectors.ascend_mooncake.protocols import BlockIds, ConnectorWorker, ReqMeta
from kv_patches.dcp import routes
from kv_patches.dcp.blocks import BlockSeries
from kv_patches.dcp.layout import Group, Pair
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
    group_pulls: list[Any]
    """Which layers and heads the rows are for, in the thread's terms."""


Task = tuple[int, int, TaskContents]
"""The prefill rank, the number of done signals that it waits for, and what is read from it."""


class DestinationRows(tuple[list[int], ...]):
    """A task's destination rows. The receiving thread hands them back when it reads and when it fails."""

    pair: Pair
    new_blocks: BlockIds
    """The request's own block ids, which are what the scheduler knows."""


@dataclass
class ThreadNotes:
    """What the rules on a receiving thread know of its worker, through `state_of`."""

    thread: object
    worker: object = None
    splits_indexer: bool = False
    """Whether the planner has made the thread read the indexer by rows of its own."""


class TaskMaker(ABC):
    """Makes the tasks of one decode rank, and remembers those of recent layouts."""

    slots = 1
    padded_indexer = False
    fills_blocks = False
    """Whether every row of a request's new blocks must be written."""

    def __init__(self, worker: ConnectorWorker) -> None:
        self.groups: tuple[Group, ...] = ()
        self._worker, self._rank = worker, worker.tp_rank
        self.of = functools.lru_cache(maxsize=512)(self._tasks)
        self._contents = functools.lru_cache(maxsize=512)(self._make_contents)

    def _tasks(self, pair: Pair, holders: Holders | None, spread: int) -> list[Task]:
        return [
            (rank, signals, self._contents(pair, stage, parts))
            for rank, stage, parts, signals in routes.visits(pair, self._rank, holders, spread)
        ]

    @abstractmethod
    def read_caches(self) -> None:
        """Sets `groups` and readies the thread for them. Raises `UnknownCache` or `Unservable`."""

    @abstractmethod
    def _make_contents(self, pair: Pair, stage: int, parts: tuple[Part, ...]) -> TaskContents: ...

    @abstractmethod
    def queue(self, task: dict[str, Any]) -> None:
        """Takes the arguments of the newest releases' `add_request`."""

    def read_request(self, meta: ReqMeta) -> ReqMeta:
        """The request's metadata, with the fields that the newest releases have."""
        return meta

    def check_request(self, meta: ReqMeta) -> None:  # noqa: B027
        """Raises `Unservable` for a request whose rows this thread would misread."""

    def check_pair(self, pair: Pair) -> None:
        """Raises `Unservable` unless this thread can make the pair's transfers."""
        pair.check()

    def can_join_heads(self) -> bool:
        """Whether the thread waits for every slice of a block's heads before it puts them in order."""
        return True
