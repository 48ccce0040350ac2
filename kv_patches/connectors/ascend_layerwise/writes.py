"""The prefill side of `worker.ascend-layerwise-failures`.

1. A request with any layer unwritten ends with a failed signal, and no other request does. vllm-ascend has
   that rule from 0.26. Before, it says that such a request is done, or blames the last one of the step.
2. After a failed signal, the next request for that decode rank starts with a handshake.
3. A write that has failed lands no more, as `ascend_timeouts` says, and the failed signal says so.
4. The later layers of a failed request are not written. On a dead path each would hold up all others.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.ascend_layerwise import attempts, signals
from kv_patches.connectors.ascend_layerwise.signals import WORKER, WRITER
from kv_patches.runtime import Forwarder, Hook, defines, members, own_class, state_of, wrap

REMEMBERED = 4096
"""An aborted request sends no signal, so its failure is only forgotten in time."""


class _Destination(Protocol):
    remote_engine_id: str
    remote_host: str
    remote_port: int
    remote_te_rpc_port: int
    trans_count: list[int]


class _LayerTask(Protocol):
    send_request: dict[str, _Destination]


class _LayerWriter(Protocol):
    engine: Any


class _PushingWorker(Protocol):
    kv_send_layer_thread: _LayerWriter
    remote_layer_metadata: dict[str, dict[int, object]]
    side_channel_host: str
    handshake_port: int


class _CheckedWrites(Forwarder):
    """Takes the place of one prefill rank's transfer engine, to see which writes fail."""

    def __init__(self, writer: _LayerWriter) -> None:
        super().__init__(writer.engine)
        self._engine, writer.engine = writer.engine, self
        self._requests: dict[str, _Destination] = {}
        self.failed: OrderedDict[str, bool] = OrderedDict()

    def note(self, request_ids: Iterable[str]) -> None:
        self.failed.update(dict.fromkeys(request_ids, True))
        while len(self.failed) > REMEMBERED:
            self.failed.popitem(last=False)

    def write_layer(self, write: Callable[[_LayerTask], object], task: _LayerTask) -> object:
        self._requests = task.send_request
        try:
            return write(task)
        except Exception:
            self.note(task.send_request)
            raise

    def batch_transfer_sync_write(self, session: str, *descriptors: object) -> int:
        names = [
            name
            for name, to in self._requests.items()
            if session == f"{to.remote_host}:{to.remote_te_rpc_port}"
        ]
        if names and all(name in self.failed for name in names):
            return -1
        result: int = self._engine.batch_transfer_sync_write(session, *descriptors)
        if result < 0:
            self.note(names)
        return result


def fail(writer: _LayerWriter, request_id: str) -> None:
    """The request ends with a failed signal, whatever becomes of its writes."""
    state_of(writer, _CheckedWrites).note([request_id])


def _outdated(worker: object) -> set[tuple[str, int]]:
    """The engine id and port of each decode rank that may have restarted."""
    return set()


@contextlib.contextmanager
def _naming(worker: _PushingWorker, load: _Destination) -> Iterator[None]:
    """The worker reads its host only to sign a signal, and only on this thread."""
    host = worker.side_channel_host
    worker.side_channel_host = attempts.with_name(host, load)
    try:
        yield
    finally:
        worker.side_channel_host = host


def _on_signal(
    inner: Callable[..., None],
    worker: _PushingWorker,
    req_id: str,
    req_meta: _Destination,
    group_idx: int,
    trans_flag: bool = True,
) -> None:
    if trans_flag and req_id not in state_of(worker.kv_send_layer_thread, _CheckedWrites).failed:
        with _naming(worker, req_meta):
            return inner(req_id, req_meta, group_idx, trans_flag=trans_flag)
    return _signal_failure(worker, req_id, req_meta, group_idx)


def _on_unchecked_signal(
    inner: Callable[[str, _Destination, int], None],
    worker: _PushingWorker,
    req_id: str,
    req_meta: _Destination,
    group_idx: int,
    trans_flag: bool = True,
) -> None:
    if req_id not in state_of(worker.kv_send_layer_thread, _CheckedWrites).failed:
        with _naming(worker, req_meta):
            return inner(req_id, req_meta, group_idx)
    return _signal_failure(worker, req_id, req_meta, group_idx)


def _signal_failure(worker: _PushingWorker, req_id: str, req_meta: _Destination, group_idx: int) -> None:
    state_of(worker.kv_send_layer_thread, _CheckedWrites).failed.pop(req_id, None)
    state_of(worker, _outdated).add((req_meta.remote_engine_id, req_meta.remote_port))
    sender, senders = f"{worker.side_channel_host}:{worker.handshake_port}", req_meta.trans_count[group_idx]
    signals.send_failure(
        req_meta.remote_host, req_meta.remote_port, req_id, senders, attempts.with_name(sender, req_meta)
    )


def _shake_hands_again(
    inner: Callable[[str, _Destination], object], worker: _PushingWorker, req_id: str, req_meta: _Destination
) -> object:
    """Forgets the outdated handshakes. That is left to this thread, which is the one that reads them."""
    outdated = state_of(worker, _outdated)
    while outdated:
        engine_id, port = outdated.pop()
        worker.remote_layer_metadata.get(engine_id, {}).pop(port, None)
    return inner(req_id, req_meta)


def _note_failed_handshake(
    inner: Callable[[str, _Destination], object], worker: _PushingWorker, req_id: str, req_meta: _Destination
) -> object:
    try:
        return inner(req_id, req_meta)
    except Exception:
        state_of(worker.kv_send_layer_thread, _CheckedWrites).note([req_id])
        raise


def _check_writes(inner: Callable[[], None], writer: _LayerWriter) -> None:
    inner()
    state_of(writer, _CheckedWrites)


def _write_layer(
    inner: Callable[[_LayerTask], object], writer: _LayerWriter, send_task: _LayerTask
) -> object:
    return state_of(writer, _CheckedWrites).write_layer(inner, send_task)


def _apply(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "update_decoder_info", _shake_hands_again)
    wrap(own_class(module, WRITER), "__init__", _check_writes)
    wrap(own_class(module, WRITER), "_transfer_kv_cache", _write_layer)


def _follow_signals(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "send_done_send_signal", _on_signal)


def _check_signals(module: ModuleType) -> None:
    wrap(own_class(module, WORKER), "update_decoder_info", _note_failed_handshake)
    wrap(own_class(module, WORKER), "send_done_send_signal", _on_unchecked_signal)


_SEAMS = (
    *members(WORKER, "update_decoder_info(req_id, req_meta)", "remote_layer_metadata"),
    *members("ReqMeta", "remote_engine_id", "remote_port"),
    *signals.SEAMS,
    *members(WORKER, "kv_send_layer_thread", "side_channel_host", "handshake_port"),
    f"{WORKER}.send_done_send_signal(req_id, req_meta, group_idx, ...)",
    *members(WRITER, "__init__(...)", "_transfer_kv_cache(send_task)", "engine"),
    *members("ReqMeta", "remote_host", "remote_te_rpc_port", "trans_count"),
    "SendTask.send_request",
)
_CHECKS_WRITES = defines(f"{signals.MODULE}:SendTask.failed_requests")
_FLAGGED_SIGNAL = f"{WORKER}.send_done_send_signal(req_id, req_meta, group_idx, trans_flag)"
HOOKS = (
    Hook(signals.MODULE, _apply, _SEAMS),
    Hook(signals.MODULE, _follow_signals, (_FLAGGED_SIGNAL,), _CHECKS_WRITES),
    Hook(signals.MODULE, _check_signals, (), ~_CHECKS_WRITES),
)
