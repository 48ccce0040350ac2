"""Has a vllm-ascend decode rank use KV only if the prefill rank still held it when the read had ended.

Symptom: a request that waited for longer than `VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT`, or whose decode leg was
sent twice, is answered from another request's KV. After a prefill server has restarted under the same engine
id, every load fails.

Cause: a decode rank reads blocks by their address, and nothing tells it that they have been freed. It keeps
the addresses of its first handshake for ever.

Rules:
1. Before a read the decode rank asks the prefill rank to keep the request. A read that ends within that
   promise is right, whatever becomes of the prefill rank.
2. After any other read it asks whether the rank holds the request. A request is held without a break, so it
   was held during the read. Otherwise, or with no answer, the read fails.
3. An answer names the prefill rank's memory. If that has changed, the read starts with a handshake.
4. A stock rank answers each question with the handshake, and its reads are as on stock.
5. A prefill rank times a request by its own clock, and not by that of its scheduler's host.
6. A read that has failed writes no more, as `ascend_timeouts` says.

`hold_answers` has the prefill rank's side, and `pull_leases` the pull connector's. `rejections` releases a
hand-off that will not be read.
"""

import contextlib
import threading
import time
import uuid

from kv_patches.connectors.ascend_mooncake import questions, releases
from kv_patches.connectors.ascend_mooncake.hold_answers import IS_HELD, KEEP, LET_GO, HoldAnswer, memory_of
from kv_patches.connectors.ascend_mooncake.protocols import QueuedTask, ReceivingThread
from kv_patches.runtime import ASCEND, Forwarder, Inner, Intervention, Message, Patch, Side
from kv_patches.transfer import load_failures

SILENCE_S = 5.0
"""No server restarts in less."""
NOT_HELD = Intervention("reads_of_freed_kv", "Reads that failed because the prefill rank had freed their KV")

_FIRST_READ = threading.Lock()


class _RunningTask(threading.local):
    task: QueuedTask | None = None
    promise: HoldAnswer | None = None
    kept_until = 0.0


class _PrefillRank(questions.AskedPeer):
    """What its answers have shown. One thread at a time reads a rank."""

    promises = True
    answers: bool | None = None


class HoldChecks(Forwarder):
    """Takes the place of one decode rank's transfer engine, so that a failed check is a failed read."""

    def __init__(self, thread: ReceivingThread) -> None:
        super().__init__(thread.engine)
        self._thread, self._engine, self._running = thread, thread.engine, _RunningTask()
        self._ranks: dict[tuple[str, int], _PrefillRank] = {}

    def _rank_of(self, task: QueuedTask) -> _PrefillRank:
        address = task["remote_host"], task["remote_handshake_port"]
        return self._ranks.setdefault(address, _PrefillRank(*address))

    def run(self, handle: Inner[None], req_meta: QueuedTask) -> None:
        running, rank = self._running, self._rank_of(req_meta)
        token, asked_at = uuid.uuid4().hex, time.monotonic()
        promise = self._ask_to_keep(req_meta, token) if any(req_meta["local_block_ids"]) else None
        running.task, running.promise = req_meta, promise
        running.kept_until = asked_at + (promise.kept_s if promise else 0)
        try:
            handle(req_meta)
        finally:
            # The load has been reported by now, so this adds nothing to the time to the first token.
            # A rank that has answered only after the read may have made its promise late.
            if rank.promises and rank.heard_at >= asked_at:
                with contextlib.suppress(ConnectionError):
                    self.ask(req_meta, questions.PROMPT_S, LET_GO, token)

    def _ask_to_keep(self, task: QueuedTask, token: str) -> HoldAnswer | None:
        rank = self._rank_of(task)
        if not rank.promises and time.monotonic() < rank.heard_at + SILENCE_S:
            return None
        # With no answer, the read will show whether the rank is there.
        with contextlib.suppress(ConnectionError):
            if promise := self.ask(task, questions.PROMPT_S, KEEP, token):
                rank.promises = True
                self._knows_memory(task, promise.memory)
                return promise
            rank.promises = False
            rank.answers = (
                self.ask({**task, "remote_request_id": ""}, questions.PROMPT_S, IS_HELD) is not None
            )
        return None

    def _ask_after_read(self, task: QueuedTask) -> HoldAnswer | None:
        """Asks whether the request is still held. Silence is an error only if the rank has ever answered."""
        rank = self._rank_of(task)
        try:
            return None if rank.answers is False else self.ask(task, questions.ANSWER_S, IS_HELD)
        except ConnectionError:
            if rank.answers:
                raise
        return None

    def batch_transfer_sync_read(self, *descriptors: object) -> int:
        result: int = self._engine.batch_transfer_sync_read(*descriptors)
        task, answer = self._running.task, self._running.promise
        if task is None or result < 0:
            return result
        if time.monotonic() >= self._running.kept_until:
            answer = self._ask_after_read(task)
        if answer and not (self._knows_memory(task, answer.memory) and answer.is_held):
            NOT_HELD.record("request %r", task["request_id"])
            raise RuntimeError("kv-patches: the prefill server had freed this request's KV, or has restarted")
        return result

    def _knows_memory(self, task: QueuedTask, memory: int) -> bool:
        """Forgets a handshake that is out of date."""
        engine_id, port = task["remote_engine_id"], task["remote_handshake_port"]
        addresses = self._thread.kv_caches_base_addr.get(engine_id, {})
        if port not in addresses:
            return False
        if memory == memory_of(self._thread.remote_te_port[engine_id][port], addresses[port]):
            return True
        del addresses[port]
        return False

    def ask(self, task: QueuedTask, seconds: float, kind: str, *token: str) -> HoldAnswer | None:
        """Asks the task's prefill rank a question. Returns None if that rank does not know the question."""
        reader = (
            None if task["remote_port_send_num"] else f"{self._thread.local_engine_id} {task['request_id']}"
        )
        answer = self._rank_of(task).ask(seconds, kind, task["remote_request_id"], reader, *token)
        if isinstance(answer, list):
            self._rank_of(task).answers = True
            return HoldAnswer(*answer[1:])
        self._knows_memory(task, memory_of(answer["te_rpc_port"], answer["kv_caches_base_addr"]))
        return None


def check_holds(inner: Inner[None], thread: ReceivingThread, req_meta: QueuedTask) -> None:
    if releases.is_another_connector(thread):
        return inner(req_meta)
    # After a device fault, vllm-ascend 0.35 gives the thread a new engine, and the old one must close.
    with _FIRST_READ:
        if not isinstance(checks := thread.engine, HoldChecks):
            checks = thread.engine = HoldChecks(thread)
    return checks.run(inner, req_meta)


PATCH = Patch(
    name="worker.ascend-leases",
    symptom="With vllm-ascend's Mooncake, a late or retried request gets wrong KV, and a restart fails all",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/6570",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(),
    not_needed={},
    needs=(*load_failures.NEEDS, "worker.ascend-hybrid-failures"),
    connector="MooncakeConnectorV1",
    other_connectors=("MooncakeHybridConnector", "MooncakePullConnector", "MooncakeD2RHConnectorV1"),
    messages=(
        Message("Force freed expired request", cause="KV expired, and a decode server may still read it"),
        Message("Force freed request", cause="KV expired, and a decode server may still read it"),
    ),
    cause="The prefill server freed KV that a decode server may still read",
    side=Side.BOTH,
)
