"""Symptom: with `SimpleCPUOffloadConnector`, answers from the CPU cache are wrong, or a cache reset fails.

Cause: the connector keeps a reference to each block that it saves, so no other request can take one.
But it trusts that such a block holds its hash's KV, and it drops the reference only during a step.

Rules:
1. A copy starts after the work that is queued on the model's stream.
2. A saved block is offered only if it still has its hash. A failed load takes that away.
3. An idle engine steps until its saves are reported, and their blocks are free. With `lazy_offload`, a step
   that runs and ends no request starts no save. Such steps would copy the GPU's free blocks over a smaller
   CPU cache for ever, and keep those blocks from a request that waits for them.
4. A request is offered a load only from a point at which the lookup can start, and if
   `transfer/cache_hits.py` allows it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.simple_offload import releases
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Message, Patch, state_of
from kv_patches.scheduler.releases import block_sizes
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import saves
from kv_patches.transfer.releases import computes_whole_prompt


class SimpleOffload:
    def __init__(self, planner: Any, scheduler: Scheduler) -> None:
        self._pool, self._planner = scheduler.kv_cache_manager.block_pool, planner
        # The lookup counts from the local hit, as if the request began there.
        groups = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._aligned_to = math.lcm(*block_sizes(scheduler), *map(releases.attention_chunk, groups))
        state_of(scheduler, planners).append(planner)

    def offer(self, match: Inner[Offer], request: Request, num_computed_tokens: int) -> Offer:
        if computes_whole_prompt(request) or num_computed_tokens % self._aligned_to:
            # A hit past the end finds nothing, and still lets go of what an earlier lookup has pinned.
            return match(request, request.num_tokens)
        return match(request, num_computed_tokens)

    def publish(
        self, publish: Inner[None], gpu_block_ids: list[int], cpu_block_ids: list[int], *details: Any
    ) -> None:
        gpu, cpu = self._pool.blocks, self._planner.cpu_block_pool.blocks
        are_right = []
        for source, target in zip(gpu_block_ids, cpu_block_ids, strict=True):
            # From 0.30 the CPU's block gets its hash only now.
            is_right = (key := gpu[source].block_hash) and cpu[target].block_hash in (None, key)
            are_right.append(is_right)
            if not is_right:
                cpu[target].reset_hash()
                self._planner.cpu_block_pool.free_blocks([cpu[target]])
                self._pool.free_blocks([gpu[source]])
        if all(are_right):
            return publish(gpu_block_ids, cpu_block_ids, *details)
        wrong = sum(not each for each in are_right)
        saves.SKIPPED.record("%d of %d blocks lost their hash during their save", wrong, len(are_right))
        columns: tuple[Sequence[object] | None, ...] = (gpu_block_ids, cpu_block_ids, *details)
        return publish(*(each and list(itertools.compress(each, are_right)) for each in columns))


def save_lazily(prepare: Inner[Result], planner: Any, scheduler_output: SchedulerOutput) -> Result:
    if scheduler_output.num_scheduled_tokens or scheduler_output.finished_req_ids:
        return prepare(scheduler_output)
    # It is how many of the GPU's free blocks a step looks at.
    target, planner._target_free = planner._target_free, 0
    try:
        return prepare(scheduler_output)
    finally:
        planner._target_free = target


def planners(scheduler: Scheduler) -> list[Any]:
    return []


def needs_a_step(has_finished_requests: Inner[bool], scheduler: Scheduler) -> bool:
    return has_finished_requests() or any(each.has_pending_stores() for each in state_of(scheduler, planners))


def after_the_model(launch: Inner[Result], worker: Any) -> Result:
    """A save would overtake the step that writes its blocks, and a load the zeroing of its own."""
    if (copies := worker._connector_metadata) and (copies.load_gpu_blocks or copies.store_gpu_blocks):
        import torch

        model_stream = torch.get_device_module(worker.device).current_stream()
        if copies.load_gpu_blocks:
            worker.load_stream.wait_stream(model_stream)
        if copies.store_gpu_blocks:
            worker.store_stream.wait_stream(model_stream)
            releases.read_in_stream_order(worker._backend)
    return launch()


PATCH = Patch(
    name="worker.simple-offload",
    symptom="With SimpleCPUOffloadConnector, wrong KV is offloaded, or an idle engine cannot reset its cache",
    upstream=(*links("issues", 45704), *links("pull", 46278)),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.19"),
    not_needed={"this build has no SimpleCPUOffloadConnector": releases.IS_ABSENT},
    needs=("worker.failed-loads",),
    connector="SimpleCPUOffloadConnector",
    cause="A load of another connector failed while its blocks were being offloaded",
    messages=(Message("assert primary_hash is not None", within="in _process_store_completion"),),
)
