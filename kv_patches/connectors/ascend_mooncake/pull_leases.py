"""`worker.ascend-leases` for the pull connector of `MooncakeConnectorV2`, whose scheduler holds the KV.

From 0.35 heartbeats keep a hand-off that a decode server has got in time. Nothing tells a later reader.
So after its reads a decode rank asks whether the request is still held. If it is not, or if a server that has
answered before is silent, the load fails. A stock server is asked once, and trusted.

The prefill scheduler hears of a release only with a report from its workers, and a step without tokens brings
none. A pool that is full of released hand-offs then stays full. So such a step gets an empty report.
"""

import contextlib
import copy
from collections import defaultdict
from typing import Any

from kv_patches.connectors.ascend_mooncake import questions, releases
from kv_patches.connectors.ascend_mooncake.hold_answers import IS_HELD
from kv_patches.connectors.ascend_mooncake.leases import NOT_HELD
from kv_patches.runtime import Forwarder, Inner, state_of
from kv_patches.scheduler.places import Places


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


def hear_releases(connector: Any, scheduler: object) -> None:
    from vllm.v1.outputs import KVConnectorOutput

    half = connector.connector_scheduler

    def add_report(batch: object, output: Any) -> Any:
        if output.kv_connector_output is None and half._reqs_need_send:
            output = copy.copy(output)  # vLLM has one empty output for all steps.
            output.kv_connector_output = KVConnectorOutput()
        return output

    if half.vllm_config.kv_transfer_config.is_kv_producer:
        state_of(scheduler, Places).before_output.append(add_report)


class _PullChecks:
    """One decode rank's. Several threads end its loads."""

    def __init__(self, thread: Any) -> None:
        self._offloads = type(thread).__module__ != releases.PULL_WORKER
        """The threads that offload sparse KV are left alone."""
        self._idle: defaultdict[tuple[str, int], list[questions.AskedPeer]] = defaultdict(list)
        self._answers: dict[str, bool] = {}
        """By engine id, which is new at each start of a server."""

    def was_freed(self, request_id: str, request: Any) -> bool:
        engine_id = request.remote_engine_id
        if self._offloads or self._answers.get(engine_id) is False:
            return False
        answer = self._ask((request.remote_host, request.remote_port), request.remote_request_id)
        if answer is not None:
            self._answers[engine_id] = isinstance(answer, list)
        if was_freed := self._answers.get(engine_id, False) and answer != [True]:
            NOT_HELD.record("request %r", request_id)
        return was_freed

    def _ask(self, address: tuple[str, int], name: str) -> object:
        try:
            peer = self._idle[address].pop()
        except IndexError:
            peer = questions.AskedPeer(*address)
        answer = None
        with contextlib.suppress(ConnectionError):
            answer = peer.ask(questions.ANSWER_S, IS_HELD, name)
            self._idle[address].append(peer)
        return answer


def report_failures(thread: Any) -> None:
    """Stock hides them where its scheduler would die of the report. `worker.failed-loads` takes any."""
    thread.can_report_invalid_block_ids = True


def check_hold(inner: Inner[None], thread: object, request_id: str, request: object, failed: bool) -> None:
    inner(request_id, request, failed or state_of(thread, _PullChecks).was_freed(request_id, request))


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
    return {name for name, request in requests.items() if name in failed or checks.was_freed(name, request)}
