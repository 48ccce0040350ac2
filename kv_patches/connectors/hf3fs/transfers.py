"""Symptom: with `HF3FSKVConnector`, answers are wrong after a failed read, or another request's KV is stored.

Cause: a load that fails is reported as finished. A thread reads a save's blocks after its step, whoever has
them by then. A request that resumes on the V1 runner is saved from the blocks that it had before.

Rules:
1. A load that fails is reported by its blocks, no later than its end.
2. A save holds its blocks, as `transfer/saves.py` says.
3. A request that resumes starts from its new block table, and from the tokens that it has computed.
"""

from concurrent.futures import Future
from typing import Any

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.engine.protocols import Result, SchedulerOutput
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import VLLM, Inner, Message, Patch, state_of
from kv_patches.scheduler.releases import resumed_requests
from kv_patches.transfer import load_failures
from kv_patches.transfer.releases import lacks
from kv_patches.transfer.stores.nan_saves import HasNan

NAME = "HF3FSKVConnector"
MODULE = f"{CONNECTORS}.hf3fs.hf3fs_connector"


class HF3FSTransfers:
    """Those of one worker. A future's result says whether its transfer has succeeded."""

    def __init__(self, connector: object) -> None:
        self.holds = SaveHolds()
        self._loads: dict[Future[bool], tuple[str, list[int]]] = {}

    def save(self, submit: Inner[Future[bool]], request_id: str, block_ids: list[int]) -> Future[bool]:
        future = submit(request_id, block_ids)
        self.holds.watch(request_id, block_ids, future.done)
        return future

    def load(self, submit: Inner[Future[bool]], request_id: str, block_ids: list[int]) -> Future[bool]:
        self._loads[future := submit(request_id, block_ids)] = request_id, block_ids
        return future

    def add_failed_blocks(self, inner: Inner[set[int]]) -> set[int]:
        failed = inner()
        for future in [each for each in self._loads if each.done()]:
            request_id, blocks = self._loads.pop(future)
            if not future.result():
                load_failures.REPORTED.record("the load of request %r failed", request_id)
                failed = failed.union(blocks)
        return failed


def of_manager(manager: Any) -> HF3FSTransfers:
    return state_of(manager._connector, HF3FSTransfers)


def resume(build: Inner[Result], connector: Any, scheduler_output: SchedulerOutput) -> Result:
    cached: Any = scheduler_output.scheduled_cached_reqs
    for request_id in resumed_requests(cached):
        state = connector._scheduling_states[request_id]
        computed = cached.num_computed_tokens[cached.req_ids.index(request_id)]
        state.allocated_block_ids, state.token_ids = [], state.request.all_token_ids[:computed]
    return build(scheduler_output)


def leave_out_nans(connector: Any, has_nan: HasNan) -> None:
    for job in connector._connector_metadata.requests:
        if job.save_block_op and has_nan([job.block_ids], len(job.token_ids)):
            job.save_block_op = None


PATCH = Patch(
    name="worker.hf3fs-transfers",
    symptom="With HF3FSKVConnector, a failed load gives wrong tokens, or another request's KV is stored",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.20"),
    not_needed={f"this build has no {NAME}": lacks(NAME)},
    needs=(*load_failures.NEEDS, "worker.block-ownership"),
    connector=NAME,
    cause="A load from 3FS failed, and the request went on with the blocks as they were",
    messages=(Message("for Loaded request"),),
)
