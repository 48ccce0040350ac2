"""Keeps a pull that cannot be served yet, or at all, out of the way of the others on a prefill worker.

Symptom: after some requests have reached only the decode server, every hand-off takes minutes. A decode leg
that is sent twice gets another request's KV, or waits for the timeout. A repeated prefill leg leaks blocks.

Cause: a pull waits for its request in one of the worker's 20 senders, even if that request has come and gone.
The worker frees a request when it has counted enough pulls, while other pulls may still be reading it.

Rules:
1. A pull waits in a task of its own. The connector is given only the requests that are ready.
2. A request waits until the timeout, and a little longer if the scheduler has its prefill request. It ends
   sooner only if it is withdrawn, if its KV has expired, or if its prefill request is aborted meanwhile. A
   transfer id that has been used before shows nothing, since a router may send both legs again.
3. Every request gets one answer, and none is written after it.
4. `held_requests` says when KV is freed.
"""

import asyncio
import math
from collections.abc import Awaitable, Collection, Iterable
from typing import Any

from kv_patches.connectors.mooncake import releases
from kv_patches.connectors.mooncake.held_requests import HeldRequests
from kv_patches.connectors.mooncake.protocols import (
    RouterSocket,
    VllmMooncakeStep,
    VllmMooncakeWorker,
    XferMetadata,
    XferResponse,
)
from kv_patches.engine.added_fields import PREFILL_LEGS, WITHDRAWN
from kv_patches.runtime import VLLM, Inner, Intervention, Message, Patch, Side, logger

ENDED = Intervention(
    "ended_transfer_pulls", "Mooncake pulls whose prefill request was aborted or had expired"
)
RETRY_S = 3.0
"""How long a pull waits for another prefill request, in place of one that was aborted or has expired."""
BACKLOG_S = 55.0
"""A stock worker starts a pull's timeout only at its turn, and a decode rank waits 60 s past the timeout."""
CHECK_S = 0.5
"""When the connector is asked to check the layout of a pull that has no request ready yet."""


class _CollectedAnswers(list[bytes]):
    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None:
        self.append(frames[1])


class WaitingPulls:
    """The pulls that wait on one prefill worker. But for `start_step`, only its sender loop uses this."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        self.worker, self.held = worker, HeldRequests(worker)
        self.scheduled: set[str] = set()
        """The transfer ids that have a request in the scheduler."""
        self._by_asker: dict[bytes, _WaitingPull] = {}
        self._by_transfer: dict[str, set[_WaitingPull]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, inner: Inner[Awaitable[None]]) -> None:
        await inner()
        for task in self._tasks:
            task.cancel()

    async def take(
        self, inner: Inner[Awaitable[None]], identity: bytes, sock: RouterSocket, meta: XferMetadata
    ) -> None:
        """Starts a task for a pull, or notes a withdrawal. It returns at once, which frees the sender."""
        if not (withdrawn := getattr(meta, WITHDRAWN, None)):
            pull = self._by_asker[identity] = _WaitingPull(self, inner, identity, sock, meta)
            self._tasks.add(task := asyncio.create_task(self._serve(identity, pull)))
            task.add_done_callback(self._tasks.discard)
        elif asked := self._by_asker.get(identity):
            asked.withdrawn.update(withdrawn)
            asked.has_news.set()

    async def _serve(self, asker: bytes, pull: "_WaitingPull") -> None:
        for transfer_id in pull.transfer_ids:
            self._by_transfer.setdefault(transfer_id, set()).add(pull)
        try:
            await pull.serve()
        finally:
            if self._by_asker.get(asker) is pull:
                del self._by_asker[asker]
            for transfer_id in pull.transfer_ids:
                self._by_transfer[transfer_id].remove(pull)
                if not self._by_transfer[transfer_id]:
                    del self._by_transfer[transfer_id]

    def start_step(self, inner: Inner[None], metadata: VllmMooncakeStep) -> None:
        """The connector passes a step to its sender loop only if it has news of its own."""
        inner(metadata)
        if hasattr(metadata, PREFILL_LEGS) and not (metadata.reqs_to_send or metadata.reqs_not_processed):
            asyncio.run_coroutine_threadsafe(self.worker.record_send_reqs(metadata), self.worker.sender_loop)

    async def record(self, inner: Inner[Awaitable[None]], metadata: VllmMooncakeStep) -> None:
        await self.held.record(inner, metadata)
        self._wake(transfer_id for transfer_id, blocks in metadata.reqs_to_send.values() if blocks)
        for transfer_id, has_request in getattr(metadata, PREFILL_LEGS, {}).items():
            (self.scheduled.add if has_request else self.scheduled.discard)(transfer_id)
            if has_request or not self.held.was_used(transfer_id):
                self.held.note_use(transfer_id)
            for pull in self._by_transfer.get(transfer_id, ()):
                # Stock never serves a pull that waits at an abort, since it drops the entry that it awaits.
                if not has_request and transfer_id in metadata.reqs_not_processed:
                    pull.note_end(transfer_id)
                pull.has_news.set()

    def _wake(self, transfer_ids: Iterable[str]) -> None:
        for transfer_id in transfer_ids:
            for pull in self._by_transfer.get(transfer_id, ()):
                pull.has_news.set()


class _WaitingPull:
    def __init__(
        self,
        others: WaitingPulls,
        send: Inner[Awaitable[None]],
        asker: bytes,
        sock: RouterSocket,
        pull: XferMetadata,
    ) -> None:
        self._all, self._send, self._asker, self._sock, self._pull = others, send, asker, sock, pull
        self._module, self._worker = releases.module(), others.worker
        self.transfer_ids = {transfer_id for transfer_id, _ in pull.req_blocks.values()}
        self._waiting, self._unanswered = dict(pull.req_blocks), set(pull.req_blocks)
        self._ended: dict[str, float] = {}
        """For each request whose prefill request has ended, when the pull learned of it."""
        self.withdrawn: set[str] = set()
        self.has_news = asyncio.Event()

    def note_end(self, transfer_id: str) -> None:
        names = (name for name, (wanted, _) in self._waiting.items() if wanted == transfer_id)
        self._ended.update(dict.fromkeys(names, self._worker.sender_loop.time()))

    async def serve(self) -> None:
        try:
            await self._serve()
        except Exception as error:
            logger.error("Error processing Mooncake xfer request: %s", error)
            status = self._module.MooncakeXferResponseStatus.ERROR
            await self._reply(self._module.MooncakeXferResponse(status, err_msg=str(error)))

    async def _serve(self) -> None:
        now, timeout = self._worker.sender_loop.time, self._module.envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
        for transfer_id in self.transfer_ids:
            if self._all.held.has_expired(transfer_id, timeout):
                self.note_end(transfer_id)
        deadline, check_at = now() + timeout, now() + CHECK_S
        while self._waiting:
            self.has_news.clear()
            if withdrawn := self.withdrawn & self._unanswered:
                for name in withdrawn:
                    # A pull of no blocks frees the prefill request, if that still comes.
                    self._waiting[name] = self._waiting[name][0], []
                await self._answer(withdrawn, "The decode server has withdrawn the pull.")
            elif (ready := self._ready()) or now() >= check_at:
                await self._send_ready(ready)
                deadline, check_at = now() + timeout if ready else deadline, math.inf
            else:
                await self._wait(now(), deadline, check_at)

    async def _wait(self, now: float, deadline: float, check_at: float) -> None:
        limits, ended = {}, set()
        for name, (transfer_id, blocks) in self._waiting.items():
            if transfer_id in self._all.scheduled:
                limits[name] = deadline + BACKLOG_S
            # A pull of no blocks that stayed would free the KV of the id's next use.
            elif name in self._ended or (not any(blocks) and self._all.held.was_used(transfer_id)):
                limits[name] = min(deadline, self._ended.setdefault(name, now) + RETRY_S)
                ended.add(name)
            else:
                limits[name] = deadline
        late = [name for name, limit in limits.items() if limit <= now]
        if refused := [name for name in late if name in ended]:
            for name in refused:
                if any(self._waiting[name][1]):
                    ENDED.record("request %r", name)
            await self._give_up(refused, "The prefill request was aborted, or its KV has expired.")
        elif late:
            logger.warning("Timeout waiting for P side ready: %r", late)
            await self._give_up(late, "Timeout waiting for P side ready.")
        else:
            alarm = self._worker.sender_loop.call_at(min(check_at, *limits.values()), self.has_news.set)
            await self.has_news.wait()
            alarm.cancel()

    def _ready(self) -> dict[str, Any]:
        entries = {name: self._all.held.get(transfer_id) for name, (transfer_id, _) in self._waiting.items()}
        return {name: entry for name, entry in entries.items() if entry}

    async def _send_ready(self, ready: dict[str, Any]) -> None:
        import msgspec

        collected, part = _CollectedAnswers(), {name: self._waiting.pop(name) for name in ready}
        with self._all.held.writing(ready.values()):
            await self._send(self._asker, collected, msgspec.structs.replace(self._pull, req_blocks=part))
        answers: list[XferResponse] = [self._worker._xfer_resp_decoder.decode(each) for each in collected]
        statuses = self._module.MooncakeXferResponseStatus
        if answers and answers[-1].status not in (statuses.FINISH, statuses.CONTINUE):
            self._waiting.clear()
            await self._reply(answers[-1])
        elif ready:
            # A 0.18 worker names a request among those that it has sent, even after it has refused it.
            sent = {name for answer in answers for name in answer.ok_reqs or ()}
            sent -= {name for answer in answers for name in answer.err_reqs or ()}
            reason = "; ".join(answer.err_msg for answer in answers if answer.err_msg) or None
            await self._answer(ready.keys() - sent, reason, sent, *answers[-1:])

    async def _give_up(self, names: list[str], reason: str) -> None:
        for name in names:
            del self._waiting[name]
        await self._answer(names, reason)

    async def _answer(
        self,
        failed: Collection[str],
        reason: str | None,
        sent: Collection[str] = (),
        answer: XferResponse | None = None,
    ) -> None:
        """Answers for these requests. `answer` is the connector's own, which may have further fields."""
        statuses, make = self._module.MooncakeXferResponseStatus, self._module.MooncakeXferResponse
        answer = answer or make(statuses.CONTINUE)
        answer.ok_reqs = [name for name in sent if name in self._unanswered] or None
        answer.err_reqs = [name for name in failed if name in self._unanswered] or None
        if not (answer.ok_reqs or answer.err_reqs):
            return
        self._unanswered.difference_update(sent, failed)
        # After a refusal a 0.18 worker sends one more answer, and `failures` waits for it.
        answer.status = statuses.CONTINUE if self._unanswered or answer.err_reqs else statuses.FINISH
        answer.err_msg = reason
        await self._reply(answer)
        if answer.err_reqs and not self._unanswered:
            await self._reply(make(statuses.FINISH))

    async def _reply(self, answer: XferResponse) -> None:
        await self._sock.send_multipart((self._asker, self._worker._encoder.encode(answer)))


PATCH = Patch(
    name="worker.mooncake-pulls",
    symptom="With Mooncake, abandoned pulls stall all others, and a retried leg gets wrong KV or leaks",
    upstream=("https://github.com/vllm-project/vllm/issues/50719",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    connector="MooncakeConnector",
    messages=(
        Message(
            "Timeout waiting for P side ready",
            cause="A pull waited for a request that never finished here, and held up other pulls",
        ),
        "expired before sending on P side",
    ),
    cause="Two decode legs named one transfer, or one came after its KV had been freed",
    side=Side.PREFILL,
    active_if=lambda config: config.kv_transfer_config.is_kv_producer,
)
