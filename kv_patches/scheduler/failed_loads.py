"""Symptom: after a KV load fails, a client gets a wrong token, or the engine dies.

Cause: the scheduler only moves the request's count of computed tokens back. Steps in flight still
deliver what they sampled from the bad blocks, the blocks stay in the prefix cache, a request that
was just preempted is overlooked, and a model with several cache groups is not handled at all.

Rules:
1. Nothing that was computed from a failed load reaches a client or stays in the prefix cache.
2. Under the policy `fail`, each damaged request ends with an error.
3. Under `recompute`, it goes on from its valid prefix where that is safe, and otherwise starts
   again. A load that keeps failing must end, so it is not loaded a second time. `waiting.py` has what
   happens where the connector is not proved to bear a restart or a declined offer.
4. A load of the whole prompt is of no use if it lacks the start of the last token's window, since that token
   is computed again. The request goes on as after a failed load under `recompute`, whatever the policy.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from kv_patches.engine import proved
from kv_patches.engine.addresses import MANAGER, OUTPUT, POOL, REQUEST, STATUS, links
from kv_patches.engine.protocols import Request, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Intervention, Message, Side, logger, members, state_of
from kv_patches.runtime.peers import PEERS
from kv_patches.scheduler import releases
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.general.stale_output import Cause, PromptLogprobs, StaleOutputs
from kv_patches.scheduler.request_errors import RequestErrors
from kv_patches.scheduler.rules import rule
from kv_patches.scheduler.waiting import Restarts, Unloading

FAILED_LOADS = Intervention(
    "failed_loads", "Requests that failed or were computed again after a failed KV load"
)
SHORT_WINDOWS = Intervention(
    "short_windows", "Loads of a whole prompt that were not used, since they lacked the last token's window"
)


@dataclass
class Table:
    """A request's blocks, from one admission to the next."""

    request_id: str
    groups: Sequence[list[int]]
    """The block ids of each cache group."""
    reads: int
    """The tokens that it takes as computed."""
    writes_from: int | None
    """The first token that it may have computed itself. None while it only loads."""


@dataclass
class Damage:
    valid_tokens: dict[str, int]
    """For each damaged request, the tokens before its first bad block."""
    bad_blocks: set[int]


def trace(failed: Iterable[int], tables: Iterable[Table], block_sizes: Sequence[int], null: int) -> Damage:
    """Works out which requests and blocks a failed load has damaged.

    1. A request is damaged from the first bad block among those that it reads.
    2. A block is bad if its load failed, or if a damaged request computed it after that point.
    3. Through the prefix cache, other requests read bad blocks, so the rules apply until nothing changes.

    `null` is the block that stands in for those outside a window. Nothing reads it.
    """
    damage = Damage({}, set(failed) - {null})
    candidates = list(tables)
    known = 0
    while known < len(damage.bad_blocks):
        known = len(damage.bad_blocks)
        for table in candidates:
            valid = _valid_tokens(table, damage.bad_blocks, block_sizes)
            if valid >= table.reads:
                continue
            damage.valid_tokens[table.request_id] = min(
                valid, damage.valid_tokens.get(table.request_id, valid)
            )
            if table.writes_from is not None:
                for blocks, size in zip(table.groups, block_sizes, strict=True):
                    damage.bad_blocks |= set(blocks[max(valid, table.writes_from) // size :]) - {null}
    return damage


def _valid_tokens(table: Table, bad: set[int], block_sizes: Sequence[int]) -> int:
    firsts = (
        size * next(index for index, block in enumerate(blocks) if block in bad)
        for blocks, size in zip(table.groups, block_sizes, strict=True)
        if not bad.isdisjoint(blocks)
    )
    return min(firsts, default=table.reads)


def tables_in_use(scheduler: Scheduler, batches: list[SchedulerOutput]) -> list[Table]:
    """Finds the block tables that the steps in flight were planned with.

    `batches` starts with the one whose output has come, and goes on with those in flight.

    Batches know the blocks of a request that has since been preempted or aborted, and the scheduler does not.
    """
    tables = list(_admitted(batches))
    admitted = {table.request_id for table in tables}
    for request_id, request in scheduler.requests.items():
        running = request.status.name == "RUNNING"
        if request.is_finished() or not request.num_computed_tokens or (running and request_id in admitted):
            continue
        groups = scheduler.kv_cache_manager.get_block_ids(request_id)
        if running:
            reads = request.num_computed_tokens - batches[0].num_scheduled_tokens.get(request_id, 0)
            tables.append(Table(request_id, groups, reads, writes_from=0))
        else:
            tables.append(Table(request_id, groups, request.num_computed_tokens, writes_from=None))
    return tables


def _admitted(batches: Iterable[SchedulerOutput]) -> Iterator[Table]:
    """Yields the block table of each request that these batches admit.

    A table grows after it is yielded, as later batches give its request more blocks.
    """
    latest: dict[str, Table] = {}

    def admit(request_id: str, groups: Sequence[list[int]], computed: int) -> Table:
        latest[request_id] = Table(request_id, [list(blocks) for blocks in groups], computed, computed)
        return latest[request_id]

    for batch in batches:
        for new in batch.scheduled_new_reqs:
            yield admit(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = batch.scheduled_cached_reqs
        resumed = releases.resumed_requests(cached)
        for request_id, groups, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=False
        ):
            if groups and request_id in resumed:
                yield admit(request_id, groups, computed)
            elif groups and request_id in latest:
                for blocks, more in zip(latest[request_id].groups, groups, strict=True):
                    blocks += more


class FailedLoads:
    SEAMS = (
        *StaleOutputs.SEAMS,
        *PromptLogprobs.SEAMS,
        *Unloading.SEAMS,
        *Restarts.SEAMS,
        *releases.WINDOW_SEAMS,
        *("failed_recving_kv_req_ids", "finished_recving_kv_req_ids", "recompute_kv_load_failures"),
        *members(f"{OUTPUT}:NewRequestData", "block_ids", "num_computed_tokens"),
        *members(f"{OUTPUT}:CachedRequestData", "new_block_ids", "num_computed_tokens"),
        *members(MANAGER, "get_block_ids(request_id)", "evict_blocks(block_ids)"),
        *members(STATUS, "RUNNING", "WAITING_FOR_REMOTE_KVS"),
        "vllm.config.model:ModelConfig.runner_type",
        f"{POOL}.null_block",
        f"{REQUEST}.is_prefill_chunk",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        flight: Flight,
        stale: StaleOutputs,
        unloading: Unloading,
        restarts: Restarts,
    ) -> None:
        self.landing: SchedulerOutput
        """The batch whose output the scheduler is taking in."""
        self._scheduler, self._flight, self._stale, self._unloading = scheduler, flight, stale, unloading
        self._counted: WeakSet[Request] = WeakSet()
        self._restarts = restarts
        self.windows = {} if releases.replays_windows(scheduler) else releases.window_groups(scheduler)
        config = scheduler.vllm_config
        # The V2 runner keeps its own count of computed tokens, and with async scheduling the V1 runner
        # would feed a rewound request its last sample.
        self._can_rewind = releases.uses_v1_runner(scheduler) and not config.scheduler_config.async_scheduling
        if config.model_config.runner_type == "pooling" and not scheduler.recompute_kv_load_failures:
            logger.info(
                "kv-patches: failed loads are recomputed, since an embedding's error stops the API server"
            )
            scheduler.recompute_kv_load_failures = True

    def on_failed_requests(self, handle: Inner[set[str]], failed_req_ids: set[str]) -> set[str]:
        """Notes the async loads that failed by request. The releases that have those handle them rightly."""
        for request_id in failed_req_ids:
            request = self._scheduler.requests.get(request_id)
            if request is not None and request.status.name == "WAITING_FOR_REMOTE_KVS":
                self._note(request)
        return handle(failed_req_ids)

    def on_failed_blocks(self, handle: Inner[set[str]], invalid_block_ids: set[int]) -> set[str]:
        """The requests whose output in this step is skipped. Under `fail`, the scheduler then ends them."""
        scheduler = self._scheduler
        pool = scheduler.kv_cache_manager.block_pool
        sizes, null = releases.block_sizes(scheduler), pool.null_block.block_id
        tables = tables_in_use(scheduler, [self.landing, *self._flight.steps])
        found = trace(invalid_block_ids, tables, sizes, null)
        requests = [scheduler.requests[name] for name in found.valid_tokens if name in scheduler.requests]
        damaged = {request.request_id: request for request in requests if not request.is_finished()}
        for request in damaged.values():
            self._note(request)

        if len(sizes) == 1:
            for request_id in handle(set(invalid_block_ids) - {null}):
                damaged.setdefault(request_id, scheduler.requests[request_id])
        elif damaged:
            policy = "recompute" if scheduler.recompute_kv_load_failures else "fail"
            logger.warning("kv-patches: KV load failure (failure_policy=%s) for %r", policy, list(damaged))
        bad = {block for block in found.bad_blocks if 0 <= block < len(pool.blocks)}
        if any(pool.blocks[block].block_hash is not None for block in bad):
            scheduler.kv_cache_manager.evict_blocks(bad)
        for request_id, request in damaged.items():
            # A window or a recurrent state is kept only for the end of the load, so it has no valid prefix.
            self._recover(
                request, found.valid_tokens.get(request_id, 0) if self._has_every_block(request) else 0
            )
        return set(damaged)

    def check_windows(self, take_reports: Inner[None], kv_connector_output: object) -> None:
        scheduler = self._scheduler
        loaded = scheduler.finished_recving_kv_req_ids
        known = set(loaded)
        take_reports(kv_connector_output)
        for request in map(scheduler.requests.get, loaded - known):
            if request and not request.is_finished() and self._lacks_last_window(request):
                SHORT_WINDOWS.record("request %r is computed again", request.request_id)
                releases.set_computed(scheduler, request, 0)
                scheduler.failed_recving_kv_req_ids.add(request.request_id)
                self._do_without_load(request)

    def _lacks_last_window(self, request: Request) -> bool:
        """Whether the cache has kept the window of the token after the last, which starts a block later."""
        if (end := request.num_computed_tokens) < request.num_tokens:
            return False
        tables = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        for at, group in self.windows.items():
            needed, kept = (group.get_num_skipped_tokens(each) // group.block_size for each in (end - 1, end))
            if any(block.is_null for block in tables[at][max(needed, 0) : kept]):
                return True
        return False

    def _note(self, request: Request) -> None:
        # The ranks of one load can fail in different steps.
        if request not in self._counted:
            self._counted.add(request)
            FAILED_LOADS.record("the KV load of request %r failed", request.request_id)
            PEERS.count("failed", request.kv_transfer_params)
        if self._scheduler.recompute_kv_load_failures:
            self._do_without_load(request)

    def _do_without_load(self, request: Request) -> None:
        self._unloading.without_load.add(request)
        if self._unloading.has_failed_too_often(request):
            state_of(self._scheduler, RequestErrors).fail(
                request, "the KV load of this request keeps failing"
            )

    def _has_every_block(self, request: Request) -> bool:
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return len(groups) == 1 and not any(block.is_null for block in groups[0])

    def _goes_back(self, request: Request, valid_tokens: int) -> bool:
        """Whether a running request goes on from its valid prefix, as on stock, and does not start again."""
        scheduler = self._scheduler
        if not self._has_every_block(request):
            return False
        has_no_sample = self._can_rewind and not self._flight.carries(request.request_id)
        if proved.may_decline_all(scheduler):
            return has_no_sample and request.num_computed_tokens <= valid_tokens
        # A restart could fail it or load it again, so it also goes back from the middle of its prefill.
        return has_no_sample or (releases.uses_v1_runner(scheduler) and request.is_prefill_chunk)

    def _recover(self, request: Request, valid_tokens: int) -> None:
        scheduler = self._scheduler
        self._stale.decide(request, Cause.FAILED_LOAD)
        if not scheduler.recompute_kv_load_failures:
            # A connector that saves the failed request is then offered its valid blocks alone.
            releases.set_computed(scheduler, request, min(request.num_computed_tokens, valid_tokens))
            releases.count_no_cached_tokens(request)
        elif request.status.name == "WAITING_FOR_REMOTE_KVS":
            releases.set_computed(scheduler, request, min(request.num_computed_tokens, valid_tokens))
            scheduler.failed_recving_kv_req_ids.add(request.request_id)
        elif request.status.name == "RUNNING":
            if self._goes_back(request, valid_tokens):
                releases.set_computed(scheduler, request, min(request.num_computed_tokens, valid_tokens))
            else:
                self._restarts.pending.add(request)
            request.is_prefill_chunk = True
        elif request.num_computed_tokens:
            self._unloading.take_blocks(request)


PATCH = rule(
    name="worker.failed-loads",
    symptom="After a KV load fails, a client gets a wrong token, or the engine dies",
    upstream=links("issues", 49250, 34484, 45474, 50687),
    tested=VLLM.tested(">=0.18"),
    needs=("scheduler.negative-counter", "scheduler.runner-state", "scheduler.ascend-copies"),
    brings=("scheduler.prompt-logprobs",),
    messages=(
        Message("ValueError: too many values to unpack (expected 1", within="invalid_blocks"),
        "A KV connector reported block-level load failures (invalid_block_ids) which is not supported",
    ),
    cause="A KV load failed on a model with several cache groups, which the scheduler does not handle",
    side=Side.DECODE,
)
