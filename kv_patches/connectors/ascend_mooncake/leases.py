"""Has a vllm-ascend decode rank use KV only if the prefill rank still held it when the read had ended.

Symptom: a request that waited for longer than `VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`, or whose decode leg was
sent twice, is answered from another request's KV. After a prefill server has restarted under the same engine
id, every load fails.

Cause: a decode rank reads blocks by their address, and nothing tells it that they have been freed. It keeps
the addresses of its first handshake for ever.

Rules:
1. After each read the decode rank asks the prefill rank whether it holds the request. A request is held
   without a break, so it was held during the read. Otherwise, or with no answer, the read fails.
2. The answer names the prefill rank's memory. If that has changed, the next read starts with a handshake.
   After a silence the question is also asked before a read.
3. The question is a request for the handshake, with more fields. A stock rank answers with the handshake, and
   its reads are as on stock.
4. A prefill rank times a request by its own clock, and not by that of its scheduler's host.
"""

import contextlib
import functools
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypedDict

from kv_patches.connectors import load_failures
from kv_patches.runtime import (
    ASCEND,
    Forwarder,
    Hook,
    Intervention,
    Message,
    Patch,
    Side,
    Sign,
    defines,
    members,
    own_class,
    release,
    state_of,
    wrap,
)
from kv_patches.runtime.signs import ALWAYS

ANSWER_S = 10.0
SILENCE_S = 5.0
"""No server restarts in less."""
REMEMBERED = 4096
NOT_HELD = Intervention("reads_of_freed_kv", "Reads that failed because the prefill rank had freed their KV")

_FOLDER = "vllm_ascend.distributed.kv_transfer.kv_p2p"
_V1, _HYBRID = f"{_FOLDER}.mooncake_connector", f"{_FOLDER}.mooncake_hybrid_connector"
_MARK = "kv-patches: is it held?"


class _RequestTracker(Protocol):
    reqs_to_process: set[str]


class _AnsweringThread(Protocol):
    metadata: Any
    task_tracker: _RequestTracker


class _ReadingThread(Protocol):
    engine: Any
    local_engine_id: str
    kv_caches_base_addr: dict[str, dict[int, object]]
    remote_te_port: dict[str, dict[int, int]]


class _ReadTask(TypedDict):
    request_id: str
    remote_request_id: str
    remote_engine_id: str
    remote_host: str
    remote_handshake_port: int
    remote_port_send_num: dict[int, object] | None


class HoldAnswer(NamedTuple):
    is_held: bool
    memory: int


def _memory(rpc_port: int, addresses: object) -> int:
    import msgspec

    return zlib.crc32(msgspec.msgpack.encode((rpc_port, addresses)))


def _question(request_id: str | None, reader: str | None) -> bytes:
    import msgspec

    return msgspec.msgpack.encode((b"get_meta_msg", _MARK, request_id, reader))


def _left_to_others(tracker: object) -> OrderedDict[str, bool]:
    """The latest requests for which this rank expects no reader."""
    return OrderedDict()


class _AnsweringSocket(Forwarder):
    """Stands for a prefill rank's socket, and keeps the questions from the stock loop."""

    def __init__(self, thread: _AnsweringThread, socket: Any) -> None:
        super().__init__(socket)
        self._thread, self._socket = thread, socket
        self._readers: OrderedDict[str, object] = OrderedDict()

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        start = _question(None, None)[:-2]
        while (frames := self._socket.recv_multipart())[-1].startswith(start):
            _, _, request_id, reader = msgspec.msgpack.decode(frames[-1])
            handshake = self._thread.metadata
            memory = _memory(handshake.te_rpc_port, handshake.kv_caches_base_addr)
            answer = _MARK, self._holds(request_id, reader), memory
            self._socket.send_multipart((frames[0], b"", msgspec.msgpack.encode(answer)))
        return frames

    def _holds(self, request_id: str, reader: object) -> bool:
        """Stock serves two kinds of plan that read a rank which has let go, while others keep the blocks.

        In one, two ranks of a decode request read this rank, and the first releases it. `reader` names the
        request in such a plan, and is None in any other. In the other, this server is configured with
        another decode TP than the reader has.
        """
        tracker = self._thread.task_tracker
        is_left = state_of(tracker, _left_to_others).pop(request_id, False)
        if not (is_left or request_id in tracker.reqs_to_process):
            return reader is not None and self._readers.get(request_id) == reader
        self._readers[request_id] = reader if self._readers.get(request_id, reader) == reader else None
        if len(self._readers) > REMEMBERED:
            self._readers.popitem(last=False)
        return True


class _RunningTask(threading.local):
    task: _ReadTask | None = None


class HoldChecks(Forwarder):
    """Of one decode rank. It stands for the transfer engine, so that a check fails as a read does."""

    def __init__(self, thread: _ReadingThread) -> None:
        super().__init__(thread.engine)
        self._thread, self._engine, self._running = thread, thread.engine, _RunningTask()
        self._sockets: dict[str, Any] = {}
        self._heard: dict[tuple[str, int], tuple[float, bool]] = {}
        """When each prefill rank last answered, and whether it is patched."""

    def run(self, handle: Callable[[_ReadTask], None], req_meta: _ReadTask) -> None:
        heard_at, _ = self._heard.get(
            (req_meta["remote_host"], req_meta["remote_handshake_port"]), (None, True)
        )
        if heard_at is not None and time.monotonic() > heard_at + SILENCE_S:
            # The read will show whether the rank is there.
            with contextlib.suppress(TimeoutError):
                self._knows_memory(req_meta, self.ask(req_meta, 1))
        self._running.task = req_meta
        handle(req_meta)

    def batch_transfer_sync_read(self, *descriptors: object) -> int:
        result: int = self._engine.batch_transfer_sync_read(*descriptors)
        task = self._running.task
        if task is None or result < 0:
            return result
        _, is_patched = self._heard.get((task["remote_host"], task["remote_handshake_port"]), (None, True))
        answer = self.ask(task, ANSWER_S) if is_patched else None
        if answer and not (self._knows_memory(task, answer) and answer.is_held):
            NOT_HELD.record("request %r", task["request_id"])
            raise RuntimeError("kv-patches: the prefill server had freed this request's KV, or has restarted")
        return result

    def _knows_memory(self, task: _ReadTask, answer: HoldAnswer | None) -> bool:
        """Forgets a handshake that is out of date."""
        engine_id, port = task["remote_engine_id"], task["remote_handshake_port"]
        addresses = self._thread.kv_caches_base_addr.get(engine_id, {})
        if answer is None or port not in addresses:
            return False
        if answer.memory == _memory(self._thread.remote_te_port[engine_id][port], addresses[port]):
            return True
        del addresses[port]
        return False

    def ask(self, task: _ReadTask, seconds: float) -> HoldAnswer | None:
        """None from a stock rank."""
        import msgspec
        import zmq
        from vllm.utils.network_utils import make_zmq_path, make_zmq_socket

        rank = task["remote_host"], task["remote_handshake_port"]
        path = make_zmq_path("tcp", *rank)
        socket = self._sockets.pop(path, None) or make_zmq_socket(
            zmq.Context.instance(), path, zmq.REQ, bind=False, linger=0
        )
        reader = (
            None if task["remote_port_send_num"] else f"{self._thread.local_engine_id} {task['request_id']}"
        )
        socket.send(_question(task["remote_request_id"], reader))
        if not socket.poll(int(seconds * 1000)):
            socket.close()
            raise TimeoutError(f"kv-patches: {path} has not said in {seconds:.0f} s whether it holds the KV")
        answer = msgspec.msgpack.decode(socket.recv())
        self._sockets[path] = socket
        self._heard[rank] = time.monotonic(), isinstance(answer, list)
        return HoldAnswer(*answer[1:]) if isinstance(answer, list) else None


def _check_reads(stock_class: type, inner: Callable[[], None], thread: _ReadingThread) -> None:
    inner()
    # The connectors that vllm-ascend derives from these read from other memory.
    if not any(cls.__module__.startswith("vllm_ascend.") for cls in _below(stock_class, type(thread))):
        thread.engine = state_of(thread, HoldChecks)


def _below(base: type, cls: type) -> tuple[type, ...]:
    return cls.__mro__[: cls.__mro__.index(base)]


def _handle(inner: Callable[[_ReadTask], None], thread: _ReadingThread, req_meta: _ReadTask) -> None:
    state_of(thread, HoldChecks).run(inner, req_meta)


def _answer(inner: Callable[[object], None], thread: _AnsweringThread, sock: object) -> None:
    inner(_AnsweringSocket(thread, sock))


def _apply(module: ModuleType) -> None:
    def hold_from_now(
        inner: Callable[[str, float], None], tracker: object, request_id: str, delay_start_time: float
    ) -> None:
        inner(request_id, module.time.time())

    def leave_to_others(inner: Callable[[str], None], tracker: object, request_id: str) -> None:
        left = state_of(tracker, _left_to_others)
        left[request_id] = True
        if len(left) > REMEMBERED:
            left.popitem(last=False)
        inner(request_id)

    reading = own_class(module, "KVCacheRecvingThread")
    wrap(reading, "__init__", functools.partial(_check_reads, reading))
    wrap(reading, "_handle_request", _handle)
    wrap(own_class(module, "KVCacheSendingThread"), "run_busy_loop", _answer)
    wrap(own_class(module, "KVCacheTaskTracker"), "add_delayed_request", hold_from_now)
    wrap(own_class(module, "KVCacheTaskTracker"), "add_not_transfer_request", leave_to_others)


def _hook(module: str, when: Sign = ALWAYS) -> Hook:
    seams = (
        *members(
            "KVCacheRecvingThread",
            "__init__(...)",
            "_handle_request(req_meta)",
            "engine",
            "local_engine_id",
            "kv_caches_base_addr",
            "remote_te_port",
        ),
        *members("KVCacheSendingThread", "run_busy_loop(sock)", "metadata", "task_tracker"),
        *members(
            "KVCacheTaskTracker",
            "reqs_to_process",
            "add_delayed_request(request_id, delay_start_time)",
            "add_not_transfer_request(request_id)",
        ),
        *members("MooncakeAgentMetadata", "te_rpc_port", "kv_caches_base_addr"),
        "GET_META_MSG",
        "time",
        "vllm.utils.network_utils:make_zmq_path(scheme, host, port)",
        "vllm.utils.network_utils:make_zmq_socket(ctx, path, socket_type, bind, identity, linger, ...)",
    )
    return Hook(module, _apply, seams, when)


PATCH = Patch(
    name="worker.ascend-leases",
    symptom="With vllm-ascend's Mooncake, a late or retried request gets wrong KV, and a restart fails all",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/6570",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    hooks=(
        _hook(_V1),
        _hook(_HYBRID, when=defines(_HYBRID) | release(ASCEND, ">=0.20")),
    ),
    needs=(*load_failures.NEEDS, "worker.ascend-hybrid-failures"),
    connector="MooncakeConnectorV1",
    other_connectors=("MooncakeHybridConnector",),
    messages=(
        Message("Force freed expired request", cause="KV expired, and a decode server may still read it"),
        Message("Force freed request", cause="KV expired, and a decode server may still read it"),
    ),
    cause="The prefill server freed KV that a decode server may still read",
    side=Side.BOTH,
)
