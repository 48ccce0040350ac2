"""The decode side of `worker.ascend-layerwise-failures`.

1. A failed signal fails the load at once. It also counts as that rank's done signal, so the load finishes
   when the last prefill rank has stopped writing.
2. Under the policy `fail`, a load fails after `VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`. It is not finished,
   since nothing can stop a late write. Its blocks stay taken until the signals come.
3. Under `recompute` it waits for them: the request would leave blocks of its prefix hit to that write.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from kv_patches.connectors import abandoned_loads, load_failures
from kv_patches.connectors.ascend_layerwise import signals
from kv_patches.runtime import Forwarder, Hook, logger, members, own_class, state_of, wrap

_WORKER, _LISTENER = "MooncakeLayerwiseConnectorWorker", "KVCacheRecvingLayerThread"


class _PushedLoad(Protocol):
    local_block_ids: list[list[int]]


class _PushedLoads(Protocol):
    requests: dict[str, _PushedLoad]


class _SignalListener(Protocol):
    task_tracker: dict[str, object]
    """The requests for which some of the signals have come."""


class _PushedToWorker(Protocol):
    vllm_config: Any
    kv_recv_layer_thread: _SignalListener


class _Awaited(NamedTuple):
    request_id: str
    groups: list[list[int]]
    deadline: float


def _awaited(worker: object) -> dict[str, _Awaited]:
    """By the id that the signals use, the oldest first."""
    return {}


def _failures(listener: object) -> deque[str]:
    return deque()


class _SignalSocket(Forwarder):
    """Stands for a decode rank's socket, and shows the stock loop each failed signal as a done signal."""

    def __init__(self, listener: _SignalListener, socket: Any) -> None:
        super().__init__(socket)
        self._listener, self._socket = listener, socket
        self._failed: set[str] = set()

    def recv_multipart(self) -> list[bytes]:
        import msgspec

        self._failed = {each for each in self._failed if each in self._listener.task_tracker}
        frames: list[bytes] = self._socket.recv_multipart()
        starts = (msgspec.msgpack.encode((kind, 0, 0, 0))[:-3] for kind in (signals.DONE, signals.FAILED))
        if not frames[-1].startswith(tuple(starts)):
            return frames
        kind, request_id, *rest = msgspec.msgpack.decode(frames[-1])
        if kind == signals.FAILED:
            logger.warning("kv-patches: a prefill rank has failed to send request %r", request_id)
            self._failed.add(request_id)
            frames[-1] = msgspec.msgpack.encode((signals.DONE, request_id, *rest))
        # Again with each later signal, since the first may come before the worker has heard of the load.
        if request_id in self._failed:
            state_of(self._listener, _failures).append(request_id)
        return frames


def _timeout() -> float:
    from vllm import envs

    return float(envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT)


def _start(inner: Callable[[_PushedLoads], None], worker: _PushedToWorker, metadata: _PushedLoads) -> None:
    inner(metadata)
    if worker.vllm_config.kv_transfer_config.is_kv_consumer:
        awaited = state_of(worker, _awaited)
        for request_id, load in metadata.requests.items():
            # The scheduler waits for no load of no blocks.
            if load.local_block_ids:
                deadline = time.monotonic() + _timeout()
                awaited[signals.shared_id(request_id)] = _Awaited(request_id, load.local_block_ids, deadline)


def _finished(
    inner: Callable[[], tuple[set[str], set[str]]], worker: _PushedToWorker
) -> tuple[set[str], set[str]]:
    sent, loaded = inner()
    config, awaited = worker.vllm_config.kv_transfer_config, state_of(worker, _awaited)
    if not config.is_kv_consumer:
        return sent, loaded
    ends_request = config.kv_load_failure_policy == "fail"

    def fail(name: str) -> None:
        if load := awaited.pop(name, None):
            # Any block ends the request. The first ones may be other requests' too.
            groups = [group[-1:] for group in load.groups] if ends_request else load.groups
            load_failures.report(worker, load.request_id, groups)

    failures = state_of(worker.kv_recv_layer_thread, _failures)
    while failures:
        fail(failures.popleft())
    for request_id in loaded:
        awaited.pop(signals.shared_id(request_id), None)
    while ends_request and awaited and awaited[oldest := next(iter(awaited))].deadline < time.monotonic():
        logger.warning("kv-patches: no prefill server has sent request %r in %.0f s", oldest, _timeout())
        fail(oldest)
    return sent, loaded


def _apply(module: ModuleType) -> None:
    def listen(make_socket: Callable[[], object]) -> object:
        thread: Any = threading.current_thread()
        is_listener = isinstance(thread, own_class(module, _LISTENER))
        return _SignalSocket(thread, make_socket()) if is_listener else make_socket()

    wrap(module, "make_zmq_socket", listen)
    wrap(own_class(module, _WORKER), "start_load_kv", _start)
    wrap(own_class(module, _WORKER), "get_finished", _finished)


_SEAMS = (
    *signals.SEAMS,
    *members(_WORKER, "start_load_kv(metadata)", "get_finished()", "vllm_config", "kv_recv_layer_thread"),
    f"{_LISTENER}.task_tracker",
    "make_zmq_socket",
    "MooncakeLayerwiseConnectorMetadata.requests",
    "ReqMeta.local_block_ids",
    "vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
    "vllm.config.kv_transfer:KVTransferConfig.kv_load_failure_policy",
)
HOOKS = (
    Hook(signals.MODULE, _apply, _SEAMS),
    *load_failures.hooks(signals.MODULE, "MooncakeLayerwiseConnector"),
    abandoned_loads.early_failures(signals.MODULE),
)
