"""Symptom: a decode server now and then answers from KV that is not the request's own.

Cause: with async scheduling or pipeline parallelism, a request can finish or be preempted while a
step in flight still writes to its blocks, and blocks leave a sliding window as soon as the next step
is planned. They are freed at once, and a load, which is not ordered with that step, lands in them.

Rule: on a consumer, a block returns to the pool only when the steps that were in flight at its free
have come back. `Shortage` opens with the fault that this causes in turn. The rule also holds on a
producer that can load, as one with a store does.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kv_patches.engine import proved
from kv_patches.engine.addresses import MANAGER, MULTI_CONNECTOR, POOL
from kv_patches.engine.protocols import Block, KVCacheBlocks, Request, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Cure, Inner, Intervention, Side, members, mentions
from kv_patches.scheduler import releases, waiting
from kv_patches.scheduler.flight import Flight
from kv_patches.scheduler.general import skipped_adapters
from kv_patches.scheduler.rules import rule

DEFERRED_FREES = Intervention("deferred_frees", "Frees that waited for a step in flight")
REUSED = Intervention(
    "shortage_waits", "Allocations that took blocks whose free was deferred, in place of preempting in vain"
)

PRODUCER_RULE = "worker.producer-deferred-free"


def producer_loads(scheduler: Scheduler) -> bool:
    """Whether a producer can load. A cache loads in any role, and each child has a role of its own."""

    def loads(connector: object, settings: Mapping[str, Any]) -> bool:
        extra = settings.get("kv_connector_extra_config") or {}
        if children := vars(connector).get("_connectors"):
            listed = extra.get("connectors", ())
            return len(listed) != len(children) or any(map(loads, children, listed))
        is_producer = settings.get("kv_role", "kv_producer") == "kv_producer"
        return not (is_producer and proved.is_among(connector, proved.ONLY_HAND_OFF))

    return loads(scheduler.connector, vars(scheduler.vllm_config.kv_transfer_config))


class DeferredFrees:
    """Keeps freed blocks out of the pool until the steps that may write to them have ended.

    Takes one extra reference on each block, so the engine's own free runs as it always does.
    """

    SEAMS = (
        *waiting.SKIPPING_SEAMS,
        *skipped_adapters.SEAMS,
        *releases.BLOCK_SIZE_SEAMS,
        *("max_num_scheduled_tokens", "num_lookahead_tokens"),
        *members(
            "vllm.config.kv_transfer:KVTransferConfig",
            "is_kv_consumer",
            "kv_role",
            "kv_connector_extra_config",
        ),
        f"{MULTI_CONNECTOR}._connectors",
        *members(MANAGER, "allocate_slots(request, ...)", "get_blocks(request_id)"),
        *members(POOL, "get_num_free_blocks()", "touch(blocks)", "free_blocks(ordered_blocks)"),
    )

    def __init__(self, scheduler: Scheduler, flight: Flight) -> None:
        self._scheduler, self._manager, self._flight = scheduler, scheduler.kv_cache_manager, flight
        self._take, self._release = self._manager.block_pool.touch, self._manager.block_pool.free_blocks
        self.pending: deque[tuple[SchedulerOutput, list[Block]]] = deque()
        """The last batch that may use some blocks, and the blocks in the order in which to free them."""

    def free_request(self, free: Inner[None], request: Request) -> None:
        if self._flight.carries(request.request_id):
            groups = self._manager.get_blocks(request.request_id).blocks
            self._defer(block for group in groups for block in reversed(group))
        free(request)

    def free_blocks(self, free: Inner[None], ordered_blocks: Iterable[Block]) -> None:
        if ordered_blocks and self._flight.steps:
            ordered_blocks = list(ordered_blocks)
            self._defer(ordered_blocks)
        free(ordered_blocks)

    def _defer(self, blocks: Iterable[Block]) -> None:
        if real := [block for block in blocks if not block.is_null]:
            DEFERRED_FREES.record("%d blocks stay taken for a step in flight", len(real))
            self._take(real)
            self.pending.append((self._flight.steps[-1], real))

    def release_landed(self) -> None:
        while self.pending and not self._flight.has(self.pending[0][0]):
            self._release(self.pending.popleft()[1])

    def deferred(self) -> list[Sequence[Block]]:
        """The blocks of each free that is deferred, here or by the engine."""
        return [*releases.deferred_by_engine(self._scheduler), *(blocks for _, blocks in self.pending)]

    @contextmanager
    def in_the_pool(self) -> Iterator[None]:
        """Puts the deferred blocks in the pool for a while, and defers them again even if they were taken."""
        deferred = [[block for block in blocks if not block.is_null] for blocks in self.deferred()]
        for blocks in deferred:
            self._release(blocks)
        try:
            yield
        finally:
            for blocks in deferred:
                self._take(blocks)

    def reset_prefix_cache(self, reset: Inner[bool]) -> bool:
        """Resets the prefix cache with the deferred blocks in the pool, which would otherwise refuse."""
        with self.in_the_pool():
            return reset()

    def hide_common_prefix(self, batch: SchedulerOutput) -> None:
        """Turns cascade attention off while a free is deferred, since it would count that reference."""
        if self.deferred():
            batch.num_common_prefix_blocks = [0] * len(batch.num_common_prefix_blocks)


class Shortage:
    """Symptom: when a decode server runs out of blocks, it preempts all of its running requests at once.

    Cause: a consumer defers the free of blocks that a step in flight writes to. So a preemption returns
    no block, the allocation fails again, and the scheduler goes on to the next victim.

    Rule: a running request may take blocks whose free is deferred. Its step comes after those in flight,
    on every rank, and only a load does not. So the scheduler preempts what it would without a connector,
    and leaves no running request out of a step.
    """

    def __init__(self, scheduler: Scheduler, frees: DeferredFrees) -> None:
        self._scheduler, self._frees = scheduler, frees
        self._pool = scheduler.kv_cache_manager.block_pool
        sizes = releases.block_sizes(scheduler)
        self._most_per_step = sum(scheduler.max_num_scheduled_tokens // size for size in sizes)
        self._most_per_request = sum(2 + scheduler.num_lookahead_tokens // size for size in sizes)

    def is_possible(self) -> bool:
        """Whether the running requests could ask for more blocks than are free."""
        most = self._most_per_step + self._most_per_request * len(self._scheduler.running)
        return self._pool.get_num_free_blocks() < most

    def finishing(self) -> list[Request]:
        """The requests whose last token is in flight, which the engine plans past with over two PP stages."""
        if self._scheduler.vllm_config.parallel_config.pipeline_parallel_size <= 2:
            return []
        return [
            request
            for request in self._scheduler.running
            if not request.spec_token_ids
            and 0 < request.max_tokens - request.num_output_tokens <= request.num_output_placeholders
        ]

    def allocate_slots(self, allocate: Inner[KVCacheBlocks | None], request: Request) -> KVCacheBlocks | None:
        blocks = allocate(request)
        if blocks is None and request.status.name == "RUNNING" and self._frees.deferred():
            with self._frees.in_the_pool():
                blocks = allocate(request)
            if blocks is not None:
                REUSED.record("request %r took blocks whose free was deferred", request.request_id)
        return blocks


PATCH = rule(
    name="worker.deferred-free",
    symptom="A decode server answers from wrong KV: a load landed in blocks that a step still wrote to",
    upstream=(Cure(releases.DEFERRED_FREE_FIX),),
    tested=VLLM.tested(">=0.18,<0.24"),
    not_needed={"this build defers such frees itself": releases.DEFERS_FREES},
    brings=("worker.preemption-storm",),
    side=Side.DECODE,
)

PRODUCER_PATCH = rule(
    name=PRODUCER_RULE,
    symptom="On a prefill server with a cache or a store, a load lands in blocks that a step still writes to",
    upstream=(releases.DEFERRED_FREE_FIX,),
    tested=VLLM.tested(">=0.18"),
    side=Side.PREFILL,
)

WINDOW_PATCH = rule(
    name="worker.window-deferred-free",
    symptom="With a sliding-window model, a load lands in blocks that a step in flight still uses",
    upstream=(Cure("https://github.com/vllm-project/vllm/pull/47728"), releases.DEFERRED_FREE_FIX),
    tested=VLLM.tested(">=0.18,<0.26"),
    not_needed={
        "this build moves a window only past finished steps": mentions(MANAGER, "num_in_flight_tokens")
    },
    brings=("worker.preemption-storm",),
    side=Side.DECODE,
)

STORM_PATCH = rule(
    name="worker.preemption-storm",
    symptom="A decode server that runs out of blocks preempts all of its running requests at once",
    upstream=(
        Cure(releases.PREEMPTION_STORM_FIX),
        "https://github.com/vllm-project/vllm-ascend/issues/14055",
        "https://github.com/vllm-project/vllm-ascend/issues/16315",
    ),
    tested=VLLM.tested(">=0.24,<0.30"),
    not_needed={
        "only worker.deferred-free defers frees here, and it brings this rule": releases.FREES_AT_ONCE,
        "this build preempts no request whose blocks are in flight": releases.SPARES_BLOCKS_IN_FLIGHT,
    },
    side=Side.DECODE,
)
