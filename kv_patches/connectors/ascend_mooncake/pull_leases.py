"""`worker.ascend-leases` for the pull connector of `MooncakeConnectorV2`, whose scheduler holds the KV.

From 0.35 heartbeats keep a hand-off that a decode server has got in time. Nothing tells a later reader.

1. After its reads, a decode rank asks whether the request is still held. If not, the load fails. So it does
   if a server that has answered before is silent.
2. After a failed load from a server that answers, the next one starts with a handshake. A stock server is not
   found again, since its hand-offs from before a restart would then be read from its new memory.
"""

import contextlib
from collections import defaultdict
from typing import Any

from kv_patches.connectors.ascend_mooncake import questions, releases
from kv_patches.connectors.ascend_mooncake.hold_answers import IS_HELD
from kv_patches.connectors.ascend_mooncake.leases import NOT_HELD
from kv_patches.runtime import Forwarder, Inner, state_of


class _SchedulerSocket(Forwarder):
    """Stands for a prefill scheduler's socket, and keeps the question from the stock loop."""

    def __init__(self, thread: Any, socket: Any) -> None:
        super().__init__(socket)
        self._thread, self._socket = thread, socket

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        while True:
            frames: list[bytes] = self._socket.recv_multipart()
            try:
                _, kind, name = msgspec.msgpack.decode(frames[-1], type=tuple[bytes, str, str])
            except msgspec.DecodeError:
                return frames
            if kind != IS_HELD:
                return frames
            is_held = releases.pull_holds(self._thread, name)
            self._socket.send_multipart((frames[0], b"", msgspec.msgpack.encode([is_held])))


def listen(inner: Inner[None], thread: object, sock: object) -> None:
    inner(_SchedulerSocket(thread, sock))


class _PullChecks:
    """One decode rank's. Several threads end its loads."""

    def __init__(self, thread: Any) -> None:
        self._thread = thread
        self._idle: defaultdict[tuple[str, int], list[questions.AskedPeer]] = defaultdict(list)
        self._answers: dict[tuple[str, int, str], bool] = {}

    def has_failed(self, request_id: str, request: Any, failed: bool) -> bool:
        thread, engine_id = self._thread, request.remote_engine_id
        server = request.remote_host, request.remote_port, engine_id
        if type(thread).__module__ != releases.PULL_WORKER:
            return failed  # The threads that offload sparse KV are left alone.
        if self._answers.get(server) is False or (failed and engine_id not in thread.remote_metadata):
            return failed
        answer = self._ask(server[:2], request.remote_request_id, failed)
        if answer is not None:
            self._answers[server] = isinstance(answer, list)
        if not self._answers.get(server) or (answer == [True] and not failed):
            return failed
        if failed:
            releases.forget_handshake(thread, engine_id)
        else:
            NOT_HELD.record("request %r", request_id)
        return True

    def _ask(self, address: tuple[str, int], name: str, is_brief: bool) -> object:
        idle = self._idle[address]
        try:
            peer = idle.pop()
        except IndexError:
            peer = questions.AskedPeer(*address)
        answer = None
        with contextlib.suppress(ConnectionError):
            answer = peer.ask(questions.PROMPT_S if is_brief else questions.ANSWER_S, IS_HELD, name)
            idle.append(peer)
        return answer


def check_hold(inner: Inner[None], thread: object, request_id: str, request: object, failed: bool) -> None:
    inner(request_id, request, state_of(thread, _PullChecks).has_failed(request_id, request, failed))


def check_holds(
    inner: Inner[set[str]],
    thread: object,
    remote_engine_id: str,
    remote_host: str,
    remote_port: int,
    requests: dict[str, object],
) -> set[str]:
    """Before 0.35 a step's loads from one server end together."""
    failed, checks = (
        inner(remote_engine_id, remote_host, remote_port, requests),
        state_of(thread, _PullChecks),
    )
    return {name for name, request in requests.items() if checks.has_failed(name, request, name in failed)}
