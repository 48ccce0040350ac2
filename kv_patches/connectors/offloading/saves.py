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

from collections.abc import Callable, Sequence

from kv_patches.connectors.offloading import engine, holds, reused_ids
from kv_patches.connectors.offloading.engine import (
    BY_DICTIONARIES,
    CONNECTOR,
    PLANNER,
    STATES,
    OffloadConnector,
    OffloadKey,
    OffloadState,
)
from kv_patches.engine.protocols import Request, Result, Scheduler, SchedulerOutput
from kv_patches.ranks.save_holds import NULL_BLOCK
from kv_patches.runtime import VLLM, Message, Patch, defines, members, mentions, wrap
from kv_patches.scheduler import releases
from kv_patches.transfer import saves


def held_tail(own: Sequence[int], true: Sequence[int]) -> int:
    """How many blocks at the end of a chunk the request still holds where the connector has them."""
    for count, (block, true_block) in enumerate(zip(reversed(own), reversed(true), strict=True)):
        if block != true_block or block == NULL_BLOCK:
            return count
    return len(own)


class OffloadSaves:
    """Limits one scheduler's saves to tokens that are computed and blocks that the request still has."""

    def __init__(self, scheduler: Scheduler, connector: OffloadConnector) -> None:
        self._manager, self._planner = scheduler.kv_cache_manager, connector.connector_scheduler
        self._chunk = engine.blocks_per_chunk(self._planner)
        self._groups = [config.group_idx for config in self._planner.config.kv_group_configs]
        self._windows, self._sizes = releases.window_groups(scheduler), releases.block_sizes(scheduler)
        # Up to 0.22, a chunk with a null block is laid out wrongly.
        self._takes_partial_chunks = engine.knows_allocations(self._planner)
        # 0.26 tells its manager of a finish before the last save, and the one with tiers then has no state.
        self._forgets_at_finish = hasattr(self._planner, "_maybe_cleanup_finished_req") and releases.is_kind(
            self._planner.manager, "Tiering"
        )
        wrap(self._planner, "update_state_after_alloc", self._admit)
        wrap(self._planner, "request_finished", self._finish)
        if self._windows:
            wrap(self._planner.manager, "prepare_store", self._save_held_chunks)

    def _admit(self, admit: Callable[[Request], None], request: Request) -> None:
        """Clears the connector's copy of the block table, since the next step brings the whole table."""
        for group in self._planner._req_status[request.request_id].group_states:
            group.block_ids.clear()
        admit(request)

    def _finish(self, finish: Callable[[Request], Result], request: Request) -> Result:
        state = self._planner._req_status.get(request.request_id)
        if state is not None and hasattr(state, "max_offload_tokens"):
            limit = self._computed_tokens(state)
            if state.max_offload_tokens is None or limit < state.max_offload_tokens:
                state.max_offload_tokens = limit
        return finish(request)

    def _computed_tokens(self, state: OffloadState) -> int:
        """How many tokens a finishing request can save. It also corrects the connector's block table."""
        request, tables = state.req, self._manager.get_block_ids(state.req.request_id)
        if self._forgets_at_finish:
            return 0
        # The last sampled token has no KV. A request that is queued or still loads has no table here.
        tokens = min(request.num_computed_tokens, max(request.num_prompt_tokens, request.num_tokens - 1))
        for index, group in zip(self._groups, state.group_states, strict=True):
            group.block_ids[:] = tables[index][: len(group.block_ids)]
            tokens = min(tokens, len(group.block_ids) * self._sizes[index])
        return tokens

    def _save_held_chunks(
        self,
        prepare: Callable[[list[OffloadKey], object], Result],
        keys: list[OffloadKey],
        req_context: object,
    ) -> Result:
        state = self._state_with(req_context)
        lost = self._lost_chunks(state, set(keys)) if state else set()
        if lost:
            saves.SKIPPED.record("%d of %d chunks have left their window", len(lost), len(keys))
        return prepare([key for key in keys if key not in lost], req_context)

    def _state_with(self, context: object) -> OffloadState | None:
        states = self._planner._req_status
        if hasattr(context, "req_id"):  # from 0.22
            return states.get(context.req_id)
        return next((state for state in states.values() if state.req_context is context), None)

    def _lost_chunks(self, state: OffloadState, keys: set[OffloadKey]) -> set[OffloadKey]:
        """The chunks among `keys` that have lost a block. A group's first chunk may start with null ones."""
        request = state.req
        lost: set[OffloadKey] = set()
        tables = None if request.is_finished() else self._manager.get_block_ids(request.request_id)
        for index, group in zip(self._groups, state.group_states, strict=True):
            if (window := self._windows.get(index)) is None:
                continue
            own, may_be_partial = group.block_ids, self._takes_partial_chunks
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


def _start_by_dictionaries(scheduler: Scheduler, connector: OffloadConnector) -> None:
    """Up to 0.19, starts each request's saves after the chunks that have left its sliding window."""
    planner, window = vars(connector.connector_scheduler), releases.window_groups(scheduler).get(0)
    if window is None:
        return

    def build(build: Callable[[SchedulerOutput], Result], scheduler_output: SchedulerOutput) -> Result:
        starts = planner["_next_stored_block_idx"]
        for request_id in scheduler_output.num_scheduled_tokens:
            skipped = window.get_num_skipped_tokens(scheduler.requests[request_id].num_computed_tokens)
            first_whole_chunk = -(-(skipped // window.block_size) // planner["block_size_factor"])
            starts[request_id] = max(starts.get(request_id, 0), first_whole_chunk)
        return build(scheduler_output)

    wrap(connector.connector_scheduler, "build_connector_meta", build)


_DICTIONARY_SEAMS = (
    *releases.WINDOW_SEAMS,
    *members(
        PLANNER, "build_connector_meta(scheduler_output)", "_next_stored_block_idx", "block_size_factor"
    ),
)
_SEAMS = (
    *engine.STATE_SEAMS,
    *releases.WINDOW_SEAMS,
    *members(PLANNER, "manager", "update_state_after_alloc(request, ...)", "request_finished(request, ...)"),
    *members(f"{STATES}:RequestGroupState", "block_ids", "offload_keys"),
    f"{STATES}:RequestOffloadState.req_context",
    f"{STATES}:OffloadingManager.prepare_store(keys, req_context, ...)",
    f"{releases.MANAGER}.get_block_ids(request_id)",
    *members(releases.REQUEST, "resumable", "num_computed_tokens", "num_prompt_tokens", "num_tokens"),
)
_SAVES_AT_FINISH = mentions(f"{PLANNER}._build_store_jobs", "finished_req_ids")
_TAKES_WHOLE_TABLES = mentions(f"{PLANNER}._update_req_states", "is_full_table")
"""Holds from 0.33, where the connector itself saves only computed tokens, from the real block table."""

PATCH = Patch(
    name="worker.offloading-saves",
    symptom="With --kv-offloading-size, an abort kills the engine, or blocks are offloaded under a wrong key",
    upstream=releases.links("issues", 49118, 52170),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        saves.scheduler_hook(CONNECTOR, OffloadSaves, _SEAMS, when=~BY_DICTIONARIES & ~_TAKES_WHOLE_TABLES),
        saves.scheduler_hook(CONNECTOR, _start_by_dictionaries, _DICTIONARY_SEAMS, when=BY_DICTIONARIES),
        saves.sessions_hook(CONNECTOR),
        *holds.HOOKS,
        *reused_ids.HOOKS,
        releases.expects(f"{STATES}:RequestOffloadState.max_offload_tokens", where=_SAVES_AT_FINISH),
        releases.expects(f"{PLANNER}._current_batch_allocated_block_ids", where=_SAVES_AT_FINISH),
        releases.expects(f"{STATES}:ReqContext.req_id", where=_SAVES_AT_FINISH),
        releases.expects(
            f"{PLANNER}._maybe_cleanup_finished_req",
            where=_SAVES_AT_FINISH & ~defines(f"{STATES}:RequestOffloadState.finished_signaled"),
        ),
    ),
    connector="OffloadingConnector",
    cause="The connector saves an aborted request as if all of its tokens had been computed",
    messages=(
        "assert len(offload_keys) == len(offload_block_ids)",
        Message(
            "KeyError: ", within="in prepare_store", cause="The tiers forgot a request before its last save"
        ),
    ),
)
