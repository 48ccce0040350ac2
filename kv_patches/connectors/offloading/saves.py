"""Symptom: a client that leaves kills a server with `--kv-offloading-size`, or offloaded KV is wrong.

Cause: the connector plans its saves from its own copy of each block table, and from 0.26 it saves a
finished request as if all of its tokens were computed. It also misses some of the ways in which a block
goes to another request.

Rules:
1. A finished request is saved as far as it was computed, and only if it still had its blocks.
2. A chunk is saved only if the request still holds each block of it that a later request would read.
3. A save holds its blocks, as `holds.py` says.
4. It outlives its request's id, as `reused_ids.py` says.
"""

from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.protocols import OffloadKey, OffloadPlanner, OffloadState
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import Request, Result, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import VLLM, Inner, Message, Patch, state_of
from kv_patches.scheduler.releases import block_sizes, window_groups
from kv_patches.transfer import saves


def held_tail(own: Sequence[int], true: Sequence[int]) -> int:
    """How many blocks at the end of a chunk the request still holds where the connector has them."""
    for count, (block, true_block) in enumerate(zip(reversed(own), reversed(true), strict=True)):
        if block != true_block or block == NULL_BLOCK:
            return count
    return len(own)


class OffloadSaves:
    """Limits one scheduler's saves to tokens that are computed and blocks that the request still has."""

    def __init__(self, planner: OffloadPlanner, scheduler: Scheduler) -> None:
        self._manager, self._planner = scheduler.kv_cache_manager, planner
        self._chunk = releases.blocks_per_chunk(planner)
        self._groups = [config.group_idx for config in planner.config.kv_group_configs]
        self._windows, self._sizes = window_groups(scheduler), block_sizes(scheduler)

    def admit(self, admit: Inner[None], request: Request) -> None:
        """Clears the connector's copy of the block table, since the next step brings the whole table."""
        for group in self._planner._req_status[request.request_id].group_states:
            group.block_ids.clear()
        admit(request)

    def finish(self, finish: Inner[Result], request: Request) -> Result:
        state = self._planner._req_status.get(request.request_id)
        if state is not None and releases.has_save_limit(state):
            limit = self._computed_tokens(state)
            if state.max_offload_tokens is None or limit < state.max_offload_tokens:
                state.max_offload_tokens = limit
        return finish(request)

    def _computed_tokens(self, state: OffloadState) -> int:
        """How many tokens a finishing request can save. It also corrects the connector's block table."""
        request, tables = state.req, self._manager.get_block_ids(state.req.request_id)
        if releases.forgets_at_finish(self._planner):
            return 0
        # The last sampled token has no KV. A request that is queued or still loads has no table here.
        tokens = min(request.num_computed_tokens, max(request.num_prompt_tokens, request.num_tokens - 1))
        for index, group in zip(self._groups, state.group_states, strict=True):
            group.block_ids[:] = tables[index][: len(group.block_ids)]
            tokens = min(tokens, len(group.block_ids) * self._sizes[index])
        return tokens

    def save_held_chunks(self, prepare: Inner[Result], keys: list[OffloadKey], req_context: object) -> Result:
        state = releases.state_with(self._planner, req_context)
        lost = self._lost_chunks(state, set(keys)) if state else set()
        if lost:
            saves.SKIPPED.record("%d of %d chunks have left their window", len(lost), len(keys))
        return prepare([key for key in keys if key not in lost], req_context)

    def _lost_chunks(self, state: OffloadState, keys: set[OffloadKey]) -> set[OffloadKey]:
        """The chunks among `keys` that have lost a block. A group's first chunk may start with null ones."""
        request = state.req
        lost: set[OffloadKey] = set()
        tables = None if request.is_finished() else self._manager.get_block_ids(request.request_id)
        for index, group in zip(self._groups, state.group_states, strict=True):
            if (window := self._windows.get(index)) is None:
                continue
            # Up to 0.22, a chunk with a null block is laid out wrongly.
            own, may_be_partial = group.block_ids, releases.knows_allocations(self._planner)
            true = tables[index] if tables else own
            for number in [number for number, key in enumerate(group.offload_keys) if key in keys]:
                start, end = number * self._chunk, (number + 1) * self._chunk
                if end > min(len(own), len(true)):
                    continue  # Not from the table: later releases save a recurrent state from a copy.
                held_from = end - held_tail(own[start:end], true[start:end])
                read_from = window.get_num_skipped_tokens(end * window.block_size - 1) // window.block_size
                if held_from > (max(start, read_from) if may_be_partial else start):
                    lost.add(group.offload_keys[number])
                else:
                    own[start:held_from] = [NULL_BLOCK] * (held_from - start)
                    may_be_partial = False
        return lost


def with_windows(manager: object, planner: OffloadPlanner) -> OffloadSaves | None:
    found = state_of(planner, OffloadSaves)
    return found if found._windows else None


class WindowStarts:
    """Up to 0.19, starts each request's saves after the chunks that have left its sliding window."""

    def __init__(self, planner: Any, scheduler: Scheduler) -> None:
        self._planner, self._requests, self._window = (
            planner,
            scheduler.requests,
            window_groups(scheduler).get(0),
        )

    def build(self, build: Inner[Result], scheduler_output: SchedulerOutput) -> Result:
        if window := self._window:
            starts = self._planner._next_stored_block_idx
            for request_id in scheduler_output.num_scheduled_tokens:
                skipped = window.get_num_skipped_tokens(self._requests[request_id].num_computed_tokens)
                first_whole_chunk = -(-(skipped // window.block_size) // self._planner.block_size_factor)
                starts[request_id] = max(starts.get(request_id, 0), first_whole_chunk)
        return build(scheduler_output)


PATCH = Patch(
    name="worker.offloading-saves",
    symptom="With --kv-offloading-size, an abort kills the engine, or blocks are offloaded under a wrong key",
    upstream=links("issues", 49118, 52170),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    connector="OffloadingConnector",
    cause="The connector saves an aborted request as if all of its tokens had been computed",
    messages=(
        "assert len(offload_keys) == len(offload_block_ids)",
        Message(
            "KeyError: ", within="in prepare_store", cause="The tiers forgot a request before its last save"
        ),
    ),
)
