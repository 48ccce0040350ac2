"""Uses KV only if the prefill server still held it when the read had landed.

Symptom: a decode request that comes after the lease, or that a router sends a second time, is answered
from another request's KV, which then stays in the prefix cache.

Cause: a read is one-sided. It succeeds whether or not the blocks still belong to the hand-off.

Rules, which compare no clocks:
1. The prefill server gives each hand-off a random lease id. It is held until the scheduler frees the
   request's blocks, and never again.
2. When a read has landed, the decode worker asks whether the lease is held. If so, it was held throughout
   the read. If not, or with no answer within the limit of a load, the read has failed.
3. Only then does the worker tell the prefill server to free the blocks.
4. A hand-off without a lease is read as stock reads it.

This file has the prefill side, and `reads` the decode side.
"""

import secrets
from collections.abc import Container, Mapping
from typing import Any
from weakref import WeakValueDictionary

from kv_patches.connectors.nixl import lease_field, releases, side_channel
from kv_patches.connectors.nixl.protocols import NixlScheduler, RankKey
from kv_patches.connectors.nixl.side_channel import HELD, NOT_HELD
from kv_patches.engine.added_fields import LEASE
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import VLLM, Inner, Patch, Side
from kv_patches.transfer import load_failures
from kv_patches.transfer.handoff.gate import Finish


class GrantedLeases:
    """The prefill side, in the scheduler's process."""

    def __init__(self, half: NixlScheduler, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._requests: WeakValueDictionary[bytes, Request] = WeakValueDictionary()
        self._agents: dict[RankKey, str] = {}

    def note_agents(self, inner: Inner[None], metadata: Mapping[RankKey, Any]) -> None:
        inner(metadata)
        for rank, handshake in metadata.items():
            agent = releases.rank_in(handshake.agent_metadata_bytes).agent_metadata
            self._agents[rank] = lease_field.digest(agent)

    def listen(self, inner: Inner[None], encoded_data: Container[RankKey]) -> None:
        side_channel.LISTENER.set((encoded_data, self._answer))
        inner(encoded_data)

    def grant(self, inner: Inner[Finish], request: Request) -> Finish:
        holds_blocks, hand_off = inner(request)
        if holds_blocks and hand_off and self._agents:
            lease_id = secrets.token_hex(12)
            self._requests[lease_id.encode()] = request
            hand_off[LEASE] = ".".join((lease_id, *self._agents.values()))
        return holds_blocks, hand_off

    def _answer(self, lease_id: bytes) -> bytes:
        """A lease is held while the scheduler has its request, which it forgets as it frees the blocks."""
        request = self._requests.get(lease_id)
        is_held = request is not None and self._scheduler.requests.get(request.request_id) is request
        return HELD if is_held else NOT_HELD


PATCH = Patch(
    name="worker.nixl-leases",
    symptom="With NIXL, a late or repeated decode request is answered from another request's KV",
    upstream=("https://github.com/aws-samples/aws-do-eks/issues/84",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=(*load_failures.NEEDS, "worker.nixl-failures"),
    connector="NixlConnector",
    messages=("Potentially invalid KV blocks for unrecognized request",),
    cause="A decode server named a hand-off after its lease had ended, or after another had read it",
    side=Side.BOTH,
)
