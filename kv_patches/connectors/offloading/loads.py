"""Symptom: a server with `--kv-offloading-size` dies or hangs when it loads, above all after a cache reset.

Cause: the connector offers loads that its own later steps cannot make, and a reset leaves its jobs behind.

Rules:
1. A request is offered a load only if the lookup has covered every block that the load fills, and if
   `transfer/cache_hits.py` allows it.
2. A load waits for the request's saves, and on a model whose new blocks are zeroed, for the zeroing.
3. A request that is preempted between two steps may load in the next.
4. A reset of the cache keeps the rules in `resets.py`.
5. Up to 0.20 the connector does not know that a block holds more tokens with DCP or PCP, so such a server
   does not start.
"""

import copy
from typing import Any

from kv_patches.connectors.offloading import releases
from kv_patches.connectors.offloading.protocols import OffloadPlanner
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import CacheGroupManager, Request, Result, Scheduler, SchedulerOutput
from kv_patches.runtime import VLLM, Inner, Message, Patch
from kv_patches.runtime.errors import StartupRefused
from kv_patches.scheduler.releases import block_sizes, window_groups
from kv_patches.scheduler.waiting import Offer
from kv_patches.transfer import cache_hits
from kv_patches.transfer.releases import computes_whole_prompt


def lookup_covers(window: CacheGroupManager, chunk: int, local: int, end: int) -> bool:
    """Whether a load from `local` to `end` tokens stays within the chunks that the lookup has found.

    The lookup takes as many chunks as a window fills that ends with a chunk. A window that ends within
    one can reach a chunk further back, and a recurrent state is stored only for the end of a block.
    """
    size = window.block_size
    reach = end - window.get_num_skipped_tokens(end)
    if reach == 1:
        return end % size == 0
    first, last = max(local, end - reach) // size, -(-end // size)
    chunks = -(-(reach + 1) // (chunk * size))
    return last - first <= chunks * chunk and (last - 1) // chunk - first // chunk < chunks


class OffloadLoads:
    def __init__(self, planner: OffloadPlanner, scheduler: Scheduler) -> None:
        self._planner, self._by_job = planner, releases.reports_by_job(planner)
        self._windows, self._sizes = window_groups(scheduler).values(), block_sizes(scheduler)

    def offer(self, match: Inner[Offer], request: Request, num_computed_tokens: int) -> Offer:
        tokens, is_async = match(request, num_computed_tokens)
        if not tokens:
            return tokens, is_async
        if computes_whole_prompt(request) or not self._can_load(num_computed_tokens, tokens):
            return cache_hits.decline(request, tokens)
        if self._by_job and self._planner._req_status[request.request_id].transfer_jobs:
            return None, False
        return tokens, is_async

    def _can_load(self, local: int, tokens: int) -> bool:
        end = local + tokens
        if any(local % size for size in self._sizes):
            return False
        if not self._by_job:
            # The connector counts local blocks by their hashes, and those outside a window have none.
            return not local or all(
                each.get_num_skipped_tokens(end) < each.block_size for each in self._windows
            )
        chunk = releases.blocks_per_chunk(self._planner)
        return releases.covers_windows(self._planner) or all(
            lookup_covers(each, chunk, local, end) for each in self._windows
        )


def hide_preemptions(
    build: Inner[Result], planner: OffloadPlanner, scheduler_output: SchedulerOutput
) -> Result:
    """Hides the preemption of a request that loads in this step, at which the connector asserts."""
    step, preempted = scheduler_output, scheduler_output.preempted_req_ids
    if preempted and (loads := planner._current_batch_load_jobs):
        step = copy.copy(step)
        step.preempted_req_ids = preempted - {job.req_id for job in loads.values()}
    return build(step)


def refuse_context_parallelism(planner: object, scheduler: Any) -> None:
    ranks = scheduler.vllm_config.parallel_config
    if ranks.decode_context_parallel_size * ranks.prefill_context_parallel_size > 1:
        raise StartupRefused(
            "kv-patches: this release's OffloadingConnector miscounts blocks with DCP or PCP, and the first "
            "long prompt would kill the engine. Use vLLM 0.21.0 or later, or turn one of them off."
        )


def after_zeroing(start: Inner[None], connector: Any) -> None:
    """Waits for the zeroing of new blocks, which is on the model's stream and not on the load's."""
    if connector._kv_cache_config.needs_kv_cache_zeroing and connector._connector_metadata.load_jobs:
        import torch

        torch.accelerator.current_stream().synchronize()
    start()


PATCH = Patch(
    name="worker.offloading-loads",
    symptom="With --kv-offloading-size, a load after a preemption or a cache reset kills the engine or hangs",
    upstream=links("issues", 46014),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18,<0.34"),
    not_needed={"its connector takes a load, or another reset, right after a reset": releases.TAKES_RESETS},
    connector="OffloadingConnector",
    cause="The connector offers a load that it cannot make, or a cache reset has left its jobs behind",
    messages=(
        "assert not req_status.transfer_jobs",
        Message("assert self._jobs[any_jid].is_store", within="in build_connector_meta"),
        "assert not self._current_batch_jobs_to_flush",
        "assert num_external_tokens == num_pending_gpu_blocks * self.gpu_block_size",
        Message("AssertionError: Block ... not found in cache", within="in prepare_load"),
    ),
)
