"""Which ranks of a prefill server a request's tasks go to.

With DCP, every rank keeps the request. Without, the server keeps attention KV only on replicas that it
chooses by the request's id, and frees the others by itself. The decode side makes the same choice.
"""

import zlib
from collections.abc import Callable

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.connectors.ascend_mooncake.protocols import ConnectorWorker
from kv_patches.connectors.ascend_mooncake.tasks import Task, TaskMaker
from kv_patches.dcp.layout import Kind, Pair, Unservable

Router = Callable[[str], list[Task]]
"""From the request's id on the prefill side to this rank's tasks."""


def router(worker: ConnectorWorker, tasks: TaskMaker, pair: Pair) -> Router:
    """Raises `Unservable` for a pair that cannot work."""
    prefill, decode, groups = pair
    if prefill.dcp == 1 and prefill.tp < decode.tp:
        raise Unservable(f"the prefill TP ({prefill.tp}) is below the decode TP ({decode.tp})")
    tasks.check_pair(pair)
    heads = {group.heads for group in groups if group.kind is not Kind.STATE}
    has_state = any(group.kind is Kind.STATE for group in groups)
    replicas = max(1, prefill.tp // min(heads, default=prefill.tp)) * prefill.pcp // prefill.dcp

    if replicas <= 1 or (prefill.dcp == 1 and prefill.stage_size == worker._decode_tp_size):
        only = tasks.of(pair, None, 0)
        return lambda request_id: only
    # State is on every rank, but a PP stage may have no state layer.
    if prefill.dcp > 1 or (has_state and prefill.size == prefill.tp):
        return lambda request_id: tasks.of(pair, None, zlib.crc32(request_id.encode()) % replicas)
    if has_state or len(heads) > 1:
        return lambda request_id: _route_each_group(worker, tasks, pair, request_id)
    return _route_once(worker, tasks, pair)


def _first_rank(worker: ConnectorWorker, pair: Pair, request_id: str) -> int:
    """The first rank of the PCP replica that keeps the request."""
    prefill = pair.prefill
    return worker._get_selected_pcp_rank(request_id, prefill.pcp) * prefill.tp if prefill.pcp > 1 else 0


def _chooser(worker: ConnectorWorker, pair: Pair, heads: int) -> Callable[[str], list[int]]:
    """A function from a request's id to the ranks of a stage that keep its KV of this many heads."""
    tp = pair.prefill.tp
    arguments = releases.rank_choice_arguments(worker, heads, tp)

    def choose(request_id: str) -> list[int]:
        first = _first_rank(worker, pair, request_id)
        try:
            lists = worker._get_remote_ranks_for_req(request_id, *arguments)
        except ValueError as error:
            raise Unservable(f"the engine cannot pick ranks of {pair.prefill}: {error}") from error
        return [first + rank for ranks in lists for rank in ranks if rank < tp]

    return choose


def _route_each_group(worker: ConnectorWorker, tasks: TaskMaker, pair: Pair, request_id: str) -> list[Task]:
    first = _first_rank(worker, pair, request_id)
    holders = (
        range(first, first + pair.prefill.tp)
        if group.kind is Kind.STATE
        else _chooser(worker, pair, group.heads)(request_id)
        for group in pair.groups
    )
    return tasks.of(pair, tuple(map(tuple, holders)), 0)


def _route_once(worker: ConnectorWorker, tasks: TaskMaker, pair: Pair) -> Router:
    """Two requests differ only in which replica has each head, so one is routed and its ranks replaced."""
    choose, size = _chooser(worker, pair, pair.groups[0].heads), pair.prefill.stage_size
    sample = choose("")
    routed = [
        (rank - rank % size, sample.index(rank % size), signals, contents)
        for rank, signals, contents in tasks.of(pair, (tuple(sample),) * len(pair.groups), 0)
    ]

    def route(request_id: str) -> list[Task]:
        chosen = choose(request_id)
        return [(stage + chosen[index], signals, contents) for stage, index, signals, contents in routed]

    return route
