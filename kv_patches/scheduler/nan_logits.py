"""Symptom: a request whose logits are NaN gets nonsense, and so does each later one that reads its KV.

Cause: with `VLLM_COMPUTE_NANS_IN_LOGITS=1` the runner counts the NaNs, and the scheduler only passes the
count on to a metric. The KV stays in the prefix cache, and is handed off and saved as any other.

Rules:
1. The request ends with an error before the scheduler takes the step's output. So it gets no token from
   that step, and hands nothing off. A connector that saves at a request's end finds nothing computed.
2. All of its blocks leave the prefix cache, since the count does not say where the NaN began.
   The caches in `Places.on_nan` discard its saves that are under way.
3. Output that is dropped, or that rests on a failed load, fails no request.

`ranks/nan_counts.py` gives each count to the right request, and `transfer/stores/nan_saves.py` is for the
caches that save within the step.
"""

from itertools import chain

from kv_patches.engine.addresses import BLOCK, MANAGER, POOL, REPORT, REQUEST, RUNNER_OUTPUT, links
from kv_patches.engine.protocols import ModelRunnerOutput, Request, Scheduler, SchedulerOutput
from kv_patches.ranks.nan_counts import VARIABLE, are_counted
from kv_patches.runtime import VLLM, Intervention, Side, members, state_of
from kv_patches.scheduler import failed_loads, releases
from kv_patches.scheduler.flight import Fate, Flight
from kv_patches.scheduler.places import Places
from kv_patches.scheduler.request_errors import RequestErrors
from kv_patches.scheduler.rules import rule

FAILED = Intervention("nan_requests", "Requests that ended with an error because their logits had a NaN")
_WHY = "the model's logits for this request have a NaN"
_GROUP_ID_BYTES = 4


def _requests_of(batch: SchedulerOutput) -> dict[str, Request]:
    """For `state_of`. By the time of its output, the scheduler has forgotten a request that was aborted."""
    return {}


class NanLogits:
    SEAMS = (
        *(*RequestErrors.SEAMS, *failed_loads.FailedLoads.SEAMS, VARIABLE),
        *members(RUNNER_OUTPUT, "num_nans_in_logits", "kv_connector_output"),
        *(f"{REPORT}.invalid_block_ids", f"{REPORT}.failed_recving | {REPORT}"),
        *(f"{POOL}.blocks", f"{BLOCK}.block_hash", f"{REQUEST}.block_hashes", f"{MANAGER}.block_pool"),
    )

    def __init__(self, scheduler: Scheduler, flight: Flight) -> None:
        self._scheduler, self._flight, self._places = scheduler, flight, state_of(scheduler, Places)
        if are_counted():
            self._places.after_pass.append(self._note_requests)

    def _note_requests(self, batch: SchedulerOutput) -> None:
        known = self._scheduler.requests
        names = batch.num_scheduled_tokens.keys() & known.keys()
        state_of(batch, _requests_of).update({name: known[name] for name in names})

    def contain(self, batch: SchedulerOutput, output: ModelRunnerOutput, fates: dict[str, Fate]) -> None:
        scheduler, errors = self._scheduler, state_of(self._scheduler, RequestErrors)
        known = scheduler.requests | state_of(batch, _requests_of)
        counts = output.num_nans_in_logits or {}
        requests = [known[name] for name, count in counts.items() if count and name in known]
        damaged = self._damaged_by_loads(batch, output)
        self._evict(requests)
        for request in requests:
            name = request.request_id
            for discard_saves in self._places.on_nan:
                discard_saves(name)
            if not (request.is_finished() or name in damaged or fates.get(name, Fate.KEEP) is not Fate.KEEP):
                FAILED.record("request %r has NaN logits", name)
                releases.set_computed(scheduler, request, 0)
                errors.fail(request, _WHY)
        errors.end_pending()

    def _damaged_by_loads(self, batch: SchedulerOutput, output: ModelRunnerOutput) -> set[str]:
        """The requests that have read what a failed load left behind. The failure policy decides on those."""
        scheduler = self._scheduler
        blocks, requests = releases.load_failures(output)
        if not blocks:
            return requests
        tables = failed_loads.tables_in_use(scheduler, [batch, *self._flight.steps])
        null = scheduler.kv_cache_manager.block_pool.null_block.block_id
        return requests | set(
            failed_loads.trace(blocks, tables, releases.block_sizes(scheduler), null).valid_tokens
        )

    def _evict(self, requests: list[Request]) -> None:
        """A block that has left its table, at a preemption or behind a window, is found by its hash."""
        manager = self._scheduler.kv_cache_manager
        held = {*chain.from_iterable(t for each in requests for t in manager.get_block_ids(each.request_id))}
        hashes = {*chain.from_iterable(each.block_hashes for each in requests)}
        # The key of a group with larger blocks ends with the last hash that it covers.
        last_hash = slice(-_GROUP_ID_BYTES - len(next(iter(hashes), b"")), -_GROUP_ID_BYTES)
        manager.evict_blocks(
            {
                block.block_id
                for block in manager.block_pool.blocks
                if block.block_hash and (block.block_id in held or block.block_hash[last_hash] in hashes)
            }
        )


PATCH = rule(
    name="worker.nan-logits",
    symptom="A request with NaN logits gets nonsense, and its KV is cached, handed off and saved",
    upstream=links("pull", 50283),
    tested=VLLM.tested(">=0.18"),
    needs=("worker.failed-loads", "scheduler.reused-id"),
    messages=(_WHY,),
    cause="The model has computed a NaN, or has read one from the KV cache",
    side=Side.BOTH,
)
