"""The part of `worker.window-hand-off` for the vllm-ascend connectors that pull.

A hand-off's list for a sliding window ends where the prompt does. Earlier blocks are left out, or are null.

1. A hand-off that lacks a part of the last token's window is not loaded. A stock prefill server's does, for
   one prompt length in each block.
2. Before 0.35, `MooncakeConnectorV1` reads that list as if it began at the first token, and skips the prefix
   hit in it. So its workers get a list in which that skip ends at the request's first new block.
3. A stock decode server would thus misread a list that is one block longer. That block travels in a field.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.engine.added_fields import WINDOW_BLOCKS
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff import fields
from kv_patches.transfer.handoff.admissions import note_unusable
from kv_patches.transfer.handoff.check import BLOCKS, LOAD
from kv_patches.transfer.handoff.gate import Finish, Match
from kv_patches.transfer.handoff.window import SEAMS as LAST_WINDOW_SEAMS

_MANAGER = "vllm.v1.core.single_type_kv_cache_manager:SlidingWindowManager"
SEAMS = (
    f"{_MANAGER}.sliding_window | {_MANAGER}.Params.sliding_window",
    f"{_MANAGER}.block_size",
    *LAST_WINDOW_SEAMS,
)
_TABLES, _SIZE = fields.list_of(fields.list_of(fields.COUNT)), fields.whole_number(1)


class Window(NamedTuple):
    group: int
    tokens: int
    block_size: int
    skipped: Callable[[int], int]
    """How many of that many computed tokens a stock server does not keep."""


def windows_of(scheduler: Any) -> list[Window]:
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    return [
        Window(index, releases.window_of(manager), manager.block_size, manager.get_num_skipped_tokens)
        for index, manager in enumerate(scheduler.kv_cache_manager.coordinator.single_type_managers)
        if type(manager) is SlidingWindowManager  # A subclass is a draft model's, whose KV decides no answer.
    ]


class PulledWindows:
    def __init__(self, connector: Any, scheduler: Any, windows: list[Window]) -> None:
        self._half, self._windows = connector.connector_scheduler, windows
        self._groups = len(scheduler.kv_cache_manager.coordinator.single_type_managers)
        self._pairs_from_start = releases.pairs_windows_from_start(self._half)

    def _listed(self, request: Request, tokens: int) -> list[tuple[Window, list[int], int, int]]:
        """For each window: the hand-off's blocks, their size, and the position at which the first begins."""
        given, own = request.kv_transfer_params or {}, self._half.block_size
        if not given.get(LOAD) or not fields.block_tables_for(self._groups).accepts(given.get(BLOCKS)):
            return []
        theirs = given["remote_block_size"] if _SIZE.accepts(given.get("remote_block_size")) else own
        if _SIZE.accepts(given.get("num_prompt_blocks")):  # A router may have appended a token.
            tokens = min(tokens, given["num_prompt_blocks"] * theirs)
        if _SIZE.accepts(given.get("remote_num_prompt_tokens")):
            tokens = min(tokens, given["remote_num_prompt_tokens"])
        earlier = given.get(WINDOW_BLOCKS, ())
        if not _TABLES.accepts(earlier) or len(earlier) != self._groups:
            earlier = [[]] * self._groups
        found = []
        for window in self._windows:
            blocks = [*earlier[window.group], *given[BLOCKS][window.group]]
            size = releases.prefill_page(given, window.group, window.block_size * theirs // own)
            if blocks and size:
                found.append((window, blocks, size, max(0, -(-tokens // size) - len(blocks)) * size))
        return found

    def _skipped(self, window: Window, hit: int) -> int:
        """How many tokens of the list a worker skips. It counts the hit in blocks of the server's size."""
        return hit * window.block_size // self._half.block_size

    def match(self, inner: Inner[Match], request: Request, num_computed_tokens: int) -> Match:
        tokens, is_async = inner(request, num_computed_tokens)
        end = num_computed_tokens + (tokens or 0)
        for window, blocks, size, start in self._listed(request, end) if tokens else ():
            needed = max(num_computed_tokens, request.num_prompt_tokens - window.tokens)
            # Where the last token is cut off the prompt, the prefill server has kept its window.
            if end == request.num_prompt_tokens and start + blocks.count(0) * size > needed:
                note_unusable(request, "the hand-off lacks a part of the last token's sliding window")
                return 0, False
            first = needed // window.block_size * window.block_size
            if self._pairs_from_start and (first - start - self._skipped(window, num_computed_tokens)) % size:
                note_unusable(request, "a sliding window begins within one of the prefill server's blocks")
                return 0, False
        return tokens, is_async

    def on_alloc(self, inner: Inner[None], request: Request, blocks: Any, num_external_tokens: int) -> None:
        given = request.kv_transfer_params
        if self._pairs_from_start and num_external_tokens and given and given.get(LOAD):
            hit, tables = given["num_computed_tokens"], None
            whole, new = blocks.get_block_ids(), blocks.get_unhashed_block_ids_all_groups()
            for window, listed, size, start in self._listed(request, hit + num_external_tokens):
                first = (len(whole[window.group]) - len(new[window.group])) * window.block_size
                ahead = (first - start - self._skipped(window, hit)) // size
                # The block that fills the list is skipped, or lands before the window.
                tables = tables or list(given[BLOCKS])
                tables[window.group] = listed[-1:] * -ahead + listed[max(ahead, 0) :]
            given[BLOCKS] = tables or given.get(BLOCKS)
        inner(request, blocks, num_external_tokens)

    def hand_off(self, inner: Inner[Finish], request: Request) -> Finish:
        holds, answer = inner(request)
        if answer and self._pairs_from_start:
            tables, length = [*map(list, answer[BLOCKS])], request.num_prompt_tokens
            earlier: list[list[int]] = [[] for _ in tables]
            for window in self._windows:
                table, size = tables[window.group], window.block_size
                usual = -(-length // size) - window.skipped(length) // size
                if len(table) == usual + 1 and all(table):
                    earlier[window.group].append(table.pop(0))
                    answer |= {BLOCKS: tuple(tables), WINDOW_BLOCKS: earlier}
        return holds, answer


def of_connector(connector: Any, scheduler: Any) -> PulledWindows | None:
    windows = windows_of(scheduler)
    is_plain = windows and not releases.stages_kv(connector)
    return PulledWindows(connector, scheduler, windows) if is_plain else None
