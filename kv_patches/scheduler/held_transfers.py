"""Shows what transfers hold in /metrics, and logs each one that is overdue. It changes no request.

The transfers are looked at once a second while there are any, and also when their number changes if they are
few. Any other step only compares a few lengths.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.ranks.rank_count import ranks_heard
from kv_patches.runtime import Intervention, logger, state_of
from kv_patches.runtime.gauges import Held, show_held
from kv_patches.scheduler import releases
from kv_patches.scheduler.block_ownership import Hold, Holds

OVERDUE_SECONDS = 30
OVERDUE = Intervention("overdue_transfers", f"Transfers that held blocks for over {OVERDUE_SECONDS} s")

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
    """Measures what transfers hold. It runs with `worker.block-ownership`, which declares its seams."""

    def __init__(self, scheduler: Scheduler, holds: Holds) -> None:
        self._scheduler, self._holds = scheduler, holds
        self._left_behind = state_of(scheduler, blocks_left_behind)
        self._seen: dict[tuple[Request, Hold], _Seen] = {}
        self._loads = releases.load_queue(scheduler)
        self._sizes = (0, 0, 0, 0)
        self._looked_at = 0.0

    def after_step(self) -> None:
        if not (self._seen or self._loads or self._holds.by_request or self._left_behind):
            return
        sizes = (
            len(self._loads),
            len(self._scheduler.finished_recving_kv_req_ids),
            len(self._holds.by_request),
            len(self._left_behind),
        )
        is_due = any(sizes) and time.monotonic() >= self._looked_at + 1
        if is_due or (sizes != self._sizes and max(sizes) <= _FEW):
            self._sizes = sizes
            self._look(time.monotonic())

    def _look(self, now: float) -> None:
        before, self._seen, self._looked_at = self._seen, {}, now
        held = {kind: Held() for kind in Hold}
        for request, kind in dict.fromkeys(self._transfers()):
            seen = self._seen[request, kind] = before.get((request, kind)) or _Seen(now, self._count(request))
            held[kind].add(seen.blocks, seen.since)
            if now - seen.since > OVERDUE_SECONDS and not seen.is_logged:
                seen.is_logged = True
                self._log(request, kind, seen.blocks, now - seen.since)
        for kind, total in held.items():
            show_held(kind.name.lower(), total)

    def _transfers(self) -> Iterator[tuple[Request, Hold]]:
        scheduler = self._scheduler
        for request in releases.load_queue(scheduler):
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
        logger.warning(
            "kv-patches: the %s of request %r is overdue: it has held %d blocks for %.0f s. "
            "Peer: %s. Ranks that have not reported: %s.",
            *(kind.name.lower(), request.request_id, blocks, seconds, peer or "the request names none"),
            "unknown" if heard is None else ", ".join(str(rank) for rank in ranks if rank not in heard),
        )
