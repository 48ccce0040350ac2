"""Symptom: with prefix caching and any KV connector, a model with Mamba or GDN layers gives wrong tokens.

Cause: with a connector, the scheduler looks up each cache group by itself and takes the longest hit. It
counts on the connector to bring the recurrent state. If nothing is loaded, the request goes on from the
attention layers' hit with a state that is empty.

Rule: a hit goes beyond what every group has only for a request that loads its prompt from a prefill
server, and only if the full-attention groups have all of it.

`hybrid_loads.py` has four more rules for earlier releases. One is also for models with a sliding window.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from weakref import WeakSet

from kv_patches.engine.addresses import COORDINATOR, MANAGER, QUEUE, REQUEST, SCHEDULER, links
from kv_patches.engine.protocols import Block, KVCacheBlocks, Request, Scheduler
from kv_patches.runtime import VLLM, Cure, Inner, Intervention, Patch, activity, members, wrap
from kv_patches.scheduler import releases
from kv_patches.scheduler.hybrid_loads import NAME

SHORTENED = Intervention("hits_shortened", "Prefix-cache hits that were cut to what every cache group has")

Hits = tuple[Sequence[Sequence[Block]], Sequence[int]]
"""The blocks and the tokens that were found, for each cache group."""
OneHit = tuple[Sequence[Sequence[Block]], int]
"""Up to vllm-ascend 0.24, its own lookup passes over the recurrent states and gives one number."""


class HybridHits:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._manager = scheduler, scheduler.kv_cache_manager
        self._windows = releases.window_groups(scheduler)
        self._needs_a_load: Request | None = None
        self._had_no_load: WeakSet[Request] = WeakSet()
        self._until_allocation = ExitStack()

    def look_up(
        self, look_up: Inner[Hits | OneHit], block_hashes: list[bytes], max_cache_hit_length: int
    ) -> Hits | OneHit:
        blocks, lengths = look_up(block_hashes, max_cache_hit_length)
        if not isinstance(lengths, int):
            return self._judge((blocks, lengths), block_hashes, max_cache_hit_length)
        by_group = [lengths if found else 0 for found in blocks]
        blocks, judged = self._judge((blocks, by_group), block_hashes, max_cache_hit_length)
        return blocks, max(judged)

    def _judge(self, hits: Hits, block_hashes: list[bytes], max_cache_hit_length: int) -> Hits:
        blocks, lengths = hits
        self._needs_a_load = None
        if not max(lengths):
            return blocks, lengths
        # The scheduler looks up the head of a queue, so the search ends there however many requests wait.
        queues = filter(None, (releases.load_queue(self._scheduler), self._scheduler.waiting))
        requests = chain((queue.peek_request() for queue in queues), self._scheduler.requests.values())
        request = next(each for each in requests if each.block_hashes is block_hashes)
        if request.skip_reading_prefix_cache:
            return self._manager.empty_kv_cache_blocks.blocks, [0]
        if min(lengths) == max(lengths):
            return blocks, lengths
        if self._can_go_beyond(request, lengths):
            self._needs_a_load = request
            self._until_allocation.close()
            self._until_allocation.enter_context(wrap(self._manager, "allocate_slots", self._allocate))
            return blocks, lengths
        blocks, length, *_ = self._manager.coordinator.find_longest_cache_hit(
            block_hashes, max_cache_hit_length
        )
        SHORTENED.record(
            "request %r has a hit of %d tokens, not %d", request.request_id, length, max(lengths)
        )
        return blocks, [length]

    def _can_go_beyond(self, request: Request, lengths: Sequence[int]) -> bool:
        params = request.kv_transfer_params
        return (
            isinstance(params, dict)
            and bool(params.get("do_remote_prefill"))
            and request not in self._had_no_load
            and all(
                length == max(lengths) for group, length in enumerate(lengths) if group not in self._windows
            )
        )

    def _allocate(
        self, allocate: Inner[KVCacheBlocks | None], request: Request, *args: object, **kwargs: object
    ) -> KVCacheBlocks | None:
        """Refuses blocks if the hit counted on a load and none came. The next pass looks it up again."""
        self._until_allocation.close()
        if request is self._needs_a_load and not kwargs.get("num_external_computed_tokens"):
            self._had_no_load.add(request)
            return None
        return allocate(request, *args, **kwargs)


def if_needed(coordinator: object, scheduler: Scheduler) -> HybridHits | None:
    if scheduler.connector is None or not releases.looks_up_each_group(scheduler):
        return None
    activity.mark(NAME)
    return HybridHits(scheduler)


SEAMS = (
    *releases.WINDOW_SEAMS,
    *members(SCHEDULER, "connector", "has_mamba_layers", "requests", "waiting"),
    f"{COORDINATOR}.find_longest_cache_hit(block_hashes, max_cache_hit_length)",
    f"{MANAGER}.allocate_slots(request, num_new_tokens, num_new_computed_tokens, "
    "new_computed_blocks, num_lookahead_tokens, num_external_computed_tokens, ...)",
    f"{MANAGER}.empty_kv_cache_blocks",
    f"{QUEUE}.peek_request()",
    *members(REQUEST, "block_hashes", "kv_transfer_params", "skip_reading_prefix_cache"),
)

PATCH = Patch(
    name=NAME,
    symptom="With prefix caching and any connector, a hybrid model gives wrong tokens",
    upstream=(*links("issues", 46453, 50454, 43884), *map(Cure, links("pull", 48425, 44409, 48481))),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.27"),
    not_needed={
        "this build takes a hit that every cache group has, unless a load brings the rest": (
            releases.TAKES_COMMON_HITS
            & ~releases.LOADS_GROUP_BY_GROUP
            & ~releases.RUNS_PAST_BLOCK_ENDS
            & ~releases.ZEROES_LOADED_BLOCKS
        )
    },
    active_if=activity.when_marked,
)
