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

import contextlib
import secrets
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Protocol
from weakref import WeakValueDictionary

from kv_patches.connectors.nixl import expiry, lease_field, reads, releases
from kv_patches.connectors.nixl.protocols import RankKey
from kv_patches.connectors.nixl.side_channel import ListenerSocket
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import VLLM, Hook, Patch, Side, members, own_class, wrap
from kv_patches.scheduler.releases import CHILDREN_SEAMS
from kv_patches.transfer import abandoned_loads, load_failures

if TYPE_CHECKING:
    import zmq

Finish = tuple[bool, dict[str, object] | None]


class Handshake(Protocol):
    agent_metadata_bytes: bytes


_LISTENER: ContextVar[tuple[Container[RankKey], Callable[[bytes], bool]]] = ContextVar("listener")
"""Set in a listener's thread: the ranks that it has, and whether a lease is held."""


class GrantedLeases:
    """The prefill side, in the scheduler's process."""

    def __init__(self, scheduler: Scheduler, half: object) -> None:
        self._scheduler = scheduler
        self._requests: WeakValueDictionary[bytes, Request] = WeakValueDictionary()
        self._agents: dict[RankKey, str] = {}
        wrap(half, "set_xfer_handshake_metadata", self._note_agents)
        wrap(half, "_nixl_handshake_listener", self._listen)
        wrap(half, "request_finished", self._grant)

    def _note_agents(
        self, inner: Callable[[Mapping[RankKey, Handshake]], None], metadata: Mapping[RankKey, Handshake]
    ) -> None:
        import msgspec

        inner(metadata)
        for rank, handshake in metadata.items():
            agent = msgspec.msgpack.decode(handshake.agent_metadata_bytes)["agent_metadata"]
            self._agents[rank] = lease_field.digest(agent)

    def _listen(self, inner: Callable[[Container[RankKey]], None], encoded_data: Container[RankKey]) -> None:
        _LISTENER.set((encoded_data, self._is_held))
        inner(encoded_data)

    def _grant(self, inner: Callable[[Request], Finish], request: Request) -> Finish:
        holds_blocks, hand_off = inner(request)
        if holds_blocks and hand_off and self._agents:
            lease_id = secrets.token_hex(12)
            self._requests[lease_id.encode()] = request
            hand_off[lease_field.FIELD] = lease_field.write(lease_id, self._agents.values())
        return holds_blocks, hand_off

    def _is_held(self, lease_id: bytes) -> bool:
        """Whether the scheduler still has the lease's request, which it forgets as it frees the blocks."""
        request = self._requests.get(lease_id)
        return request is not None and self._scheduler.requests.get(request.request_id) is request


@contextlib.contextmanager
def _open_socket(
    inner: Callable[[], contextlib.AbstractContextManager["zmq.Socket[bytes]"]],
) -> Iterator[object]:
    with inner() as socket:
        answers = _LISTENER.get(None)
        yield ListenerSocket(socket, *answers) if answers else socket


def _in_listener(module: ModuleType) -> None:
    wrap(module, "zmq_ctx", _open_socket)


def _prefill_hooks(home: releases.Home) -> tuple[Hook, ...]:
    def on_init(inner: Callable[[], None], scheduler: Scheduler) -> None:
        inner()
        for connector in abandoned_loads.instances_in(scheduler.connector, *releases.connector_of(home)):
            GrantedLeases(scheduler, vars(connector)["connector_scheduler"])

    def in_scheduler(module: ModuleType) -> None:
        wrap(own_class(module, "Scheduler"), "__init__", on_init)

    seams = (
        *members("Scheduler", "__init__(...)", "connector", "requests"),
        f"{home.connector}.connector_scheduler",
        *members(
            home.scheduler,
            "set_xfer_handshake_metadata(metadata)",
            "_nixl_handshake_listener(encoded_data, ...)",
            "request_finished(request, ...)",
        ),
        f"{home.step.partition(':')[0]}:NixlHandshakePayload.agent_metadata_bytes",
        f"{home.step.partition(':')[0]}:NixlAgentMetadata.agent_metadata",
        *CHILDREN_SEAMS,
    )
    return (
        Hook("vllm.v1.core.sched.scheduler", in_scheduler, seams, home.when),
        Hook(home.listener, _in_listener, ("zmq_ctx",), home.when),
    )


PATCH = Patch(
    name="worker.nixl-leases",
    symptom="With NIXL, a late or repeated decode request is answered from another request's KV",
    upstream=("https://github.com/aws-samples/aws-do-eks/issues/84",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        *(hook for home in releases.HOMES for hook in _prefill_hooks(home)),
        *reads.HOOKS,
        *lease_field.HOOKS,
        *expiry.HOOKS,
    ),
    needs=(*load_failures.NEEDS, "worker.nixl-failures"),
    connector="NixlConnector",
    messages=("Potentially invalid KV blocks for unrecognized request",),
    cause="A decode server named a hand-off after its lease had ended, or after another had read it",
    side=Side.BOTH,
)
