"""Which of a request's blocks are summed. They come from the scheduler, and never from the connector."""

from typing import Any

from kv_patches.transfer.checksum import releases
from kv_patches.transfer.checksum.messages import Order, RankSums, SummedBlocks
from kv_patches.transfer.load_failures import NULL_BLOCK


class OpenOrder:
    """An order to sum the blocks of the tokens from `start` up to `tokens`, and the answers so far."""

    def __init__(self, number: int, scheduler: Any, request: Any, start: int, tokens: int) -> None:
        self.number, self.request, self.tokens = number, request, tokens
        self.extents: list[SummedBlocks] = []
        self.has_every_group = True
        self.blocks: set[int] = set()
        """All that have those tokens, whether they are summed or not."""
        self.answers: dict[int, RankSums] = {}
        self._ids: list[list[int]] = []
        cache = scheduler.kv_cache_manager
        groups = zip(
            cache.coordinator.single_type_managers, cache.get_block_ids(request.request_id), strict=True
        )
        for group, (manager, table) in enumerate(groups):
            if releases.is_transferred(scheduler.kv_cache_config.kv_cache_groups[group]):
                self._add(group, manager, table, start)
        self.blocks.discard(NULL_BLOCK)

    def _add(self, group: int, manager: Any, table: list[int], start: int) -> None:
        span, is_state = manager.block_size, releases.is_mamba(manager)
        self.blocks.update(table[start // span :])
        needed = self.tokens - 1 if is_state else releases.first_needed_token(manager, self.tokens)
        first, end = max(start, needed) // span, -(-self.tokens // span)
        ids = table[first:end]
        if NULL_BLOCK in ids:
            ids = ids[len(ids) - ids[::-1].index(NULL_BLOCK) :]
        if ids and end <= len(table) and (is_state or releases.has_a_block_for_each_run_of_tokens(manager)):
            self.extents.append(
                SummedBlocks(group, self.tokens, 0, 0)
                if is_state
                else SummedBlocks(group, span, end - len(ids), start)
            )
            self._ids.append(ids)
        else:
            self.has_every_group = False

    @property
    def message(self) -> Order:
        blocks = [(*each[:3], ids) for each, ids in zip(self.extents, self._ids, strict=True)]
        return self.number, self.request.request_id, self.tokens, blocks
