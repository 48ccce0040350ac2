"""Shows what transfers hold in /metrics, and logs each that is overdue or hands off freed blocks.

Symptom: requests hang or a pool fills up, and nothing in the log or the metrics says why.

Rules, none of which changes a request:
1. The transfers are looked at once a second while there are any, and also when their number changes if they
   are few. Any other step only compares a few lengths.
2. `worker.block-ownership` knows what holds each finished request. Without it, the engine frees a request at
   its first report, so every hold that began with the request's end lasts until the blocks are freed.
3. A prefill leg that ends although its prompt is not computed was preempted in its last step, and has ended
   on that step's stale token. Its blocks have been freed, and its decode leg will hang or fail.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kv_patches.engine import traits
from kv_patches.engine.addresses import BLOCK, MANAGER, REQUEST, STATUS
from kv_patches.engine.children import CHILDREN_SEAMS
from kv_patches.engine.protocols import ModelRunnerOutput, Request, Result, SaveAnswer, Scheduler
from kv_patches.ranks.rank_count import ranks_heard
from kv_patches.runtime import VLLM, Inner, Intervention, logger, members, state_of
from kv_patches.runtime.gauges import KINDS, Held, show_held
from kv_patches.runtime.peers import PEERS
from kv_patches.scheduler import releases
from kv_patches.scheduler.block_ownership import Hold, Holds
from kv_patches.scheduler.rules import rule

OVERDUE_SECONDS = 30
OVERDUE = Intervention("overdue_transfers", f"Transfers that held blocks for over {OVERDUE_SECONDS} s")
ENDED = Intervention(
    "overdue_ends", "Overdue transfers that have ended, as in a queue that moves", KINDS, "kind"
)
FREED = Intervention("freed_hand_offs", "Prefill legs that were answered after their blocks had been freed")

_FEW = 64
_PEER_FIELDS = ("remote_engine_id", "remote_host", "remote_port", "remote_bootstrap_addr", "transfer_id")


def blocks_left_behind(scheduler: object) -> dict[Request, Sequence[object]]:
    """For `state_of`: the blocks that a failed load may still write, although its request has gone on."""
    return {}


@dataclass
class _Seen:
    since: float
    blocks: int
    is_logged: bool = False


class HeldTransfers:
    SEAMS = (
        releases.HEAP,
        "finished_recving_kv_req_ids",
        "failed_recving_kv_req_ids",
        *releases.WAITING_SEAMS,
        *CHILDREN_SEAMS,
        f"{MANAGER}.get_blocks(request_id)",
        f"{BLOCK}.is_null",
        *members(
            REQUEST, "kv_transfer_params", "num_preemptions", "num_computed_tokens", "num_prompt_tokens"
        ),
        *members(STATUS, "WAITING_FOR_REMOTE_KVS", "FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"),
        "vllm.v1.outputs:ModelRunnerOutput.kv_connector_output",
        "vllm.v1.outputs:KVConnectorOutput.finished_recving",
        "vllm.config.parallel:ParallelConfig.world_size",
    )

    def __init__(self, scheduler: Scheduler, holds: Holds | None) -> None:
        """`holds` are those of `worker.block-ownership`, if that is on."""
        self.keeps_holds = holds is None
        self._scheduler, self._holds = scheduler, holds or Holds()
        self._left_behind = state_of(scheduler, blocks_left_behind)
        self._seen: dict[tuple[Request, Hold], _Seen] = {}
        self._loads = releases.load_queue(scheduler)
        self._sizes: tuple[int, ...] = (0, 0, 0, 0)
        self._looked_at = 0.0

    def finish(self, finish: Inner[Result], request: Request, delay_free_blocks: bool = False) -> Result:
        if delay_free_blocks:
            self._holds.add(request.request_id, Hold.LOAD)
        return finish(request, delay_free_blocks)

    def ask_connector(self, ask: Inner[SaveAnswer], request: Request) -> SaveAnswer:
        if request.num_preemptions and request.num_computed_tokens < request.num_prompt_tokens:
            self._note_if_handed_off(request)
        answer = ask(request)
        if answer[0] and self.keeps_holds:
            self._holds.add(request.request_id, Hold.SAVE)
            # Another may end in this step, and a stock engine up to 0.21 may then not step for a long time.
            self._sizes = ()
        return answer

    def free(self, free: Inner[None], request: Request) -> None:
        self._holds.forget(request.request_id)
        return free(request)

    def _note_if_handed_off(self, request: Request) -> None:
        params = request.kv_transfer_params
        is_answered = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
        is_prefill_leg = isinstance(params, dict) and params.get("do_remote_decode")
        if is_answered and is_prefill_leg and not traits.sends_in_forward_pass(self._scheduler.connector):
            FREED.record("request %r", request.request_id)
            logger.warning(
                "kv-patches: request %r hands off freed blocks: it was preempted in its last step, and has "
                "the KV of %d of its %d prompt tokens. scheduler.kv-delivery prevents this.",
                *(request.request_id, request.num_computed_tokens, request.num_prompt_tokens),
            )

    def after_step(self, output: ModelRunnerOutput) -> None:
        scheduler, report = self._scheduler, output.kv_connector_output
        if report and report.finished_recving:
            for request_id in scheduler.finished_recving_kv_req_ids.intersection(report.finished_recving):
                request = scheduler.requests.get(request_id)
                if request and request_id not in scheduler.failed_recving_kv_req_ids:
                    PEERS.count("arrived", request.kv_transfer_params)
        if not (self._seen or self._loads or self._holds.by_request or self._left_behind):
            return
        sizes = (
            len(self._loads),
            len(scheduler.finished_recving_kv_req_ids),
            len(self._holds.by_request),
            len(self._left_behind),
        )
        is_due = any(sizes) and time.monotonic() >= self._looked_at + 1
        if is_due or (sizes != self._sizes and max(sizes) <= _FEW):
            self._sizes = sizes
            self._look(time.monotonic())

    def _look(self, now: float) -> None:
        before, self._seen, self._looked_at = self._seen, {}, now
        if self.keeps_holds:  # vllm-omni frees some requests without `_free_blocks`.
            for request_id in self._holds.by_request.keys() - self._scheduler.requests.keys():
                self._holds.forget(request_id)
        held = {kind: Held() for kind in Hold}
        for request, kind in dict.fromkeys(self._transfers()):
            seen = self._seen[request, kind] = before.get((request, kind)) or _Seen(now, self._count(request))
            held[kind].add(seen.blocks, seen.since)
            if now - seen.since > OVERDUE_SECONDS and not seen.is_logged:
                seen.is_logged = True
                self._log(request, kind, seen.blocks, now - seen.since)
        for (request, kind), seen in before.items():
            if seen.is_logged and (request, kind) not in self._seen:
                ENDED.record("request %r", request.request_id, reason=kind.name.lower())
        for kind, total in held.items():
            show_held(kind.name.lower(), total)

    def _transfers(self) -> Iterator[tuple[Request, Hold]]:
        scheduler = self._scheduler
        queue = releases.load_queue(scheduler)
        for request in releases.heap_of(queue) or queue:  # The order does not matter, and costs a sort.
            is_loaded = request.request_id in scheduler.finished_recving_kv_req_ids
            if request.status.name == "WAITING_FOR_REMOTE_KVS" and not is_loaded:
                yield request, Hold.LOAD
        for request_id, kinds in self._holds.by_request.items():
            if finished := scheduler.requests.get(request_id):
                yield from ((finished, kind) for kind in kinds)
        yield from ((request, Hold.LOAD) for request in self._left_behind)

    def _count(self, request: Request) -> int:
        if request in self._left_behind:
            return len(self._left_behind[request])
        groups = self._scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
        return sum(not block.is_null for group in groups for block in group)

    def _log(self, request: Request, kind: Hold, blocks: int, seconds: float) -> None:
        params = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        peer = ", ".join(f"{name}={params[name]!r:.100}" for name in _PEER_FIELDS if params.get(name))
        heard = ranks_heard(request.request_id, is_load=kind is Hold.LOAD)
        ranks = range(self._scheduler.vllm_config.parallel_config.world_size)
        OVERDUE.record("request %r", request.request_id)
        if kind is Hold.LOAD:
            PEERS.count("slow", params)
        logger.warning(
            "kv-patches: the %s of request %r is overdue: it has held %d blocks for %.0f s. "
            "Peer: %s. Ranks that have not reported: %s.",
            *(kind.name.lower(), request.request_id, blocks, seconds, peer or "the request names none"),
            "unknown" if heard is None else ", ".join(str(rank) for rank in ranks if rank not in heard),
        )


PATCH = rule(
    name="worker.observer",
    symptom="Nothing shows what transfers hold, which are overdue, or that freed blocks are handed off",
    upstream=(),
    tested=VLLM.tested(">=0.18"),
    observes=True,
)
