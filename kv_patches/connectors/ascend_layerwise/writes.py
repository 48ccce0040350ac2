"""The prefill side of `worker.ascend-layerwise-failures`.

1. A request with any layer unwritten ends with a failed signal, and no other request does. vllm-ascend has
   that rule from 0.26. Before, it says that such a request is done, or blames the last one of the step.
2. After a failed signal, the next request for that decode rank starts with a handshake.
3. A write that has failed lands no more, as `ascend_timeouts` says, and the failed signal says so.
4. The later layers of a failed request are not written. On a dead path each would hold up all others.
5. A request that the decode rank refuses, as `grants` says, has failed.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any

from kv_patches.connectors.ascend_layerwise import grants, signals
from kv_patches.connectors.ascend_layerwise.protocols import LayerwiseMeta, LayerwiseWorker, LayerWriter
from kv_patches.runtime import Forwarder, Inner, state_of

REMEMBERED = 4096
"""An aborted request sends no signal, so its failure is only forgotten in time."""
_Descriptors = tuple[list[int], list[int], list[int]]


class CheckedWrites(Forwarder):
    """Takes the place of one prefill rank's transfer engine, to see which writes fail."""

    def __init__(self, writer: LayerWriter) -> None:
        super().__init__(writer.engine)
        self._engine, writer.engine = writer.engine, self
        self._permits = grants.Permits(writer.vllm_config)
        self._requests: dict[str, LayerwiseMeta] = {}
        self.failed: OrderedDict[str, bool] = OrderedDict()

    def note(self, request_ids: Iterable[str]) -> None:
        self.failed.update(dict.fromkeys(request_ids, True))
        while len(self.failed) > REMEMBERED:
            self.failed.popitem(last=False)

    def write_layer(self, write: Inner[object], send_task: Any) -> object:
        self._requests = send_task.send_request
        try:
            self._ask_decode_ranks()
            return write(send_task)
        except Exception:
            self.note(send_task.send_request)
            raise

    def _ask_decode_ranks(self) -> None:
        by_rank: defaultdict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        for request_id, to in self._requests.items():
            if (name := signals.name_of(to)) and request_id not in self.failed:
                by_rank[to.remote_host, to.remote_port][request_id] = name + signals.shared_id(request_id)
        for rank, names in by_rank.items():
            if refused := self._permits.refused(rank, set(names.values())):
                self.note(request_id for request_id, name in names.items() if name in refused)

    def describe(self, inner: Inner[_Descriptors], send_task: object, req_id: str) -> _Descriptors:
        """A failed request's have no length. Before 0.26, one with none at all would send no signal."""
        sources, destinations, lengths = inner(send_task, req_id)
        return sources, destinations, [0] * len(lengths) if req_id in self.failed else lengths

    def batch_transfer_sync_write(self, session: str, *descriptors: list[int]) -> int:
        names = [
            name
            for name, to in self._requests.items()
            if session == f"{to.remote_host}:{to.remote_te_rpc_port}"
        ]
        if names and all(name in self.failed for name in names):
            return -1
        if 0 in (lengths := descriptors[-1]):
            descriptors = tuple(list(itertools.compress(each, lengths)) for each in descriptors)
        result: int = self._engine.batch_transfer_sync_write(session, *descriptors) if any(lengths) else 0
        if result < 0:
            self.note(names)
        return result


def fail(writer: LayerWriter, request_id: str) -> None:
    """The request ends with a failed signal, whatever becomes of its writes."""
    state_of(writer, CheckedWrites).note([request_id])


def _outdated(worker: object) -> set[tuple[str, int]]:
    """The engine id and port of each decode rank that may have restarted."""
    return set()


def heed_flag(
    inner: Inner[None],
    worker: LayerwiseWorker,
    req_id: str,
    req_meta: object,
    group_idx: int,
    trans_flag: bool = True,
) -> None:
    if not trans_flag:
        fail(worker.kv_send_layer_thread, req_id)
    inner(req_id, req_meta, group_idx)


def signal(
    inner: Inner[None],
    worker: LayerwiseWorker,
    req_id: str,
    req_meta: LayerwiseMeta,
    group_idx: int,
    trans_flag: bool = True,
) -> None:
    host, to = worker.side_channel_host, req_meta
    if state_of(worker.kv_send_layer_thread, CheckedWrites).failed.pop(req_id, False):
        state_of(worker, _outdated).add((to.remote_engine_id, to.remote_port))
        sender = signals.with_name(f"{host}:{worker.handshake_port}", to)
        signals.send_failure(to.remote_host, to.remote_port, req_id, to.trans_count[group_idx], sender)
        return
    # The worker reads its host only to sign a signal, and only on this thread.
    worker.side_channel_host = signals.with_name(host, to)
    try:
        inner(req_id, req_meta, group_idx)
    finally:
        worker.side_channel_host = host


def shake_hands(inner: Inner[object], worker: LayerwiseWorker, req_id: str) -> object:
    """Forgets the outdated handshakes. That is left to this thread, which is the one that reads them."""
    outdated = state_of(worker, _outdated)
    while outdated:
        engine_id, port = outdated.pop()
        worker.remote_layer_metadata.get(engine_id, {}).pop(port, None)
    try:
        return inner(req_id)
    except Exception:
        fail(worker.kv_send_layer_thread, req_id)
        raise
