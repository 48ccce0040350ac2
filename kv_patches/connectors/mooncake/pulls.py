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
import contextlib
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.mooncake import prefill_legs
from kv_patches.connectors.mooncake.failures import PullResponse, reads_by_itself
from kv_patches.connectors.mooncake.held_requests import HeldRequests, HoldingWorker, SendNews
from kv_patches.connectors.mooncake.pull_fields import MODULE, WITHDRAWN, WORKER, Encoder, add_field
from kv_patches.runtime import (
    VLLM,
    Hook,
    Intervention,
    Message,
    Patch,
    Side,
    defines,
    logger,
    members,
    own_class,
    state_of,
    wrap,
)
from kv_patches.scheduler.releases import expects

ENDED = Intervention(
    "ended_transfer_pulls", "Mooncake pulls whose prefill request was aborted or had expired"
)
RETRY_S = 3.0
"""How long a pull waits for another prefill request, in place of one that was aborted or has expired."""
BACKLOG_S = 55.0
"""A stock worker starts a pull's timeout only at its turn, and a decode rank waits 60 s past the timeout."""

Blocks = list[int] | list[list[int]]


class ReceivedPull(Protocol):
    req_blocks: dict[str, tuple[str, Blocks]]


class AnswerSocket(Protocol):
    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None: ...


class SendingWorker(HoldingWorker, Protocol):
    sender_loop: asyncio.AbstractEventLoop
    _encoder: Encoder
    _xfer_resp_decoder: Any


Send = Callable[[bytes, AnswerSocket, ReceivedPull], Awaitable[None]]


class _CollectedAnswers(list[bytes]):
    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None:
        self.append(frames[1])


class _WaitingPulls:
    """The pulls that wait on one prefill worker. Only its sender loop uses this."""

    def __init__(self, worker: SendingWorker) -> None:
        self.held = HeldRequests(worker)
        self.by_asker: dict[bytes, _WaitingPull] = {}
        self.by_transfer: dict[str, set[_WaitingPull]] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        self.scheduled: set[str] = set()
        """The transfer ids that have a request in the scheduler."""

    def wake(self, transfer_ids: Iterable[str]) -> None:
        for transfer_id in transfer_ids:
            for pull in self.by_transfer.get(transfer_id, ()):
                pull.has_news.set()


class _WaitingPull:
    def __init__(
        self, module: ModuleType, worker: SendingWorker, asker: bytes, sock: AnswerSocket, pull: ReceivedPull
    ) -> None:
        self._module, self._worker, self._asker, self._sock, self._pull = module, worker, asker, sock, pull
        self._all = state_of(worker, _WaitingPulls)
        self._waiting, self._unanswered = dict(pull.req_blocks), set(pull.req_blocks)
        self._ended: dict[str, float] = {}
        """For each request whose prefill request has ended, when the pull learned of it."""
        self.withdrawn: set[str] = set()
        self.has_news = asyncio.Event()

    def note_end(self, transfer_id: str) -> None:
        names = (name for name, (wanted, _) in self._waiting.items() if wanted == transfer_id)
        self._ended.update(dict.fromkeys(names, self._worker.sender_loop.time()))

    async def serve(self, send: Send) -> None:
        transfer_ids = {transfer_id for transfer_id, _ in self._waiting.values()}
        for transfer_id in transfer_ids:
            self._all.by_transfer.setdefault(transfer_id, set()).add(self)
        try:
            await self._serve(send)
        except Exception as error:
            logger.error("Error processing Mooncake xfer request: %s", error)
            status = self._module.MooncakeXferResponseStatus.ERROR
            await self._reply(self._module.MooncakeXferResponse(status, err_msg=str(error)))
        finally:
            if self._all.by_asker.get(self._asker) is self:
                del self._all.by_asker[self._asker]
            for transfer_id in transfer_ids:
                self._all.by_transfer[transfer_id].remove(self)
                if not self._all.by_transfer[transfer_id]:
                    del self._all.by_transfer[transfer_id]

    async def _serve(self, send: Send) -> None:
        now, timeout = self._worker.sender_loop.time, self._module.envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
        for transfer_id, _ in self._waiting.values():
            if self._all.held.has_expired(transfer_id, timeout):
                self.note_end(transfer_id)
        # The connector checks the layout even if nothing is ready.
        await self._send_ready(send)
        deadline = now() + timeout
        while self._waiting:
            self.has_news.clear()
            if withdrawn := self.withdrawn & self._unanswered:
                for name in withdrawn:
                    # A pull of no blocks frees the prefill request, if that still comes.
                    self._waiting[name] = self._waiting[name][0], []
                await self._answer(withdrawn, "The decode server has withdrawn the pull.")
            elif self._ready():
                await self._send_ready(send)
                deadline = now() + timeout
            else:
                await self._wait(now(), deadline)

    async def _wait(self, now: float, deadline: float) -> None:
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
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.has_news.wait(), min(limits.values()) - now)

    def _ready(self) -> dict[str, Any]:
        entries = {name: self._all.held.get(transfer_id) for name, (transfer_id, _) in self._waiting.items()}
        return {name: entry for name, entry in entries.items() if entry}

    async def _send_ready(self, send: Send) -> None:
        import msgspec

        ready, collected, pull = self._ready(), _CollectedAnswers(), self._pull
        part = {name: self._waiting.pop(name) for name in ready}
        with self._all.held.writing(ready.values()):
            await send(self._asker, collected, msgspec.structs.replace(pull, req_blocks=part))
        answers: list[PullResponse] = [self._worker._xfer_resp_decoder.decode(each) for each in collected]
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
        answer: PullResponse | None = None,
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

    async def _reply(self, answer: PullResponse) -> None:
        await self._sock.send_multipart((self._asker, self._worker._encoder.encode(answer)))


async def _take(
    module: ModuleType,
    worker: SendingWorker,
    send: Send,
    identity: bytes,
    sock: AnswerSocket,
    meta: ReceivedPull,
) -> None:
    """Starts a task for a pull, or notes a withdrawal. It returns at once, which frees the sender."""
    pulls = state_of(worker, _WaitingPulls)
    if withdrawn := getattr(meta, WITHDRAWN, None):
        if pull := pulls.by_asker.get(identity):
            pull.withdrawn.update(withdrawn)
            pull.has_news.set()
        return
    pull = pulls.by_asker[identity] = _WaitingPull(module, worker, identity, sock, meta)
    task = asyncio.create_task(pull.serve(send))
    pulls.tasks.add(task)
    task.add_done_callback(pulls.tasks.discard)


def _has_another_protocol(worker: SendingWorker) -> bool:
    """From 0.36 a worker may push layer by layer, or let the decode rank read."""
    return getattr(worker, "_layerwise", False) or reads_by_itself(worker)


async def _listen(module: ModuleType, inner: Callable[[], Awaitable[None]], worker: SendingWorker) -> None:
    if _has_another_protocol(worker):
        await inner()
        return
    # On the instance, which puts them outside all other wrappers: none of those waits in a sender either.
    with (
        wrap(worker, "send_kv_to_decode", functools.partial(_take, module, worker)),
        wrap(worker, "record_send_reqs", functools.partial(_record, worker)),
    ):
        await inner()
    for task in state_of(worker, _WaitingPulls).tasks:
        task.cancel()


async def _record(
    worker: SendingWorker, inner: Callable[[SendNews], Awaitable[None]], metadata: SendNews
) -> None:
    pulls = state_of(worker, _WaitingPulls)
    await pulls.held.record(inner, metadata)
    pulls.wake(transfer_id for transfer_id, blocks in metadata.reqs_to_send.values() if blocks)


async def _note_legs(worker: SendingWorker, news: dict[str, bool], aborted: Collection[str]) -> None:
    pulls = state_of(worker, _WaitingPulls)
    for transfer_id, has_request in news.items():
        (pulls.scheduled.add if has_request else pulls.scheduled.discard)(transfer_id)
        if has_request or not pulls.held.was_used(transfer_id):
            pulls.held.note_use(transfer_id)
        if not has_request and transfer_id in aborted:
            # Stock never serves a pull that was waiting then, since it drops the entry that the pull awaits.
            for pull in pulls.by_transfer.get(transfer_id, ()):
                pull.note_end(transfer_id)
    pulls.wake(news)


def _start_step(inner: Callable[[SendNews], None], worker: SendingWorker, metadata: SendNews) -> None:
    inner(metadata)
    if news := getattr(metadata, prefill_legs.NEWS, None):
        noting = _note_legs(worker, news, metadata.reqs_not_processed)
        asyncio.run_coroutine_threadsafe(noting, worker.sender_loop)


def _apply(module: ModuleType) -> None:
    worker = own_class(module, WORKER)
    wrap(worker, "_mooncake_sender_listener", functools.partial(_listen, module))
    wrap(worker, "start_load_kv", _start_step)


PATCH = Patch(
    name="worker.mooncake-pulls",
    symptom="With Mooncake, abandoned pulls stall all others, and a retried leg gets wrong KV or leaks",
    upstream=("https://github.com/vllm-project/vllm/issues/50719",),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        add_field(WITHDRAWN, list[str]),
        Hook(
            MODULE,
            _apply,
            seams=(
                *members(
                    WORKER,
                    "_mooncake_sender_listener(...)",
                    "send_kv_to_decode(identity, sock, meta)",
                    "record_send_reqs(metadata)",
                    "start_load_kv(metadata)",
                    "reqs_need_send",
                    "finished_sending_reqs",
                    "sender_loop",
                    "_encoder",
                    "_xfer_resp_decoder",
                ),
                *members("SendBlockMeta", "p_req_id", "transfer_id", "ready", "need_send", "sent", "sending"),
                *members("MooncakeConnectorMetadata", "reqs_to_send", "reqs_not_processed"),
                *members("MooncakeXferResponse", "status", "ok_reqs", "err_reqs", "err_msg"),
                *members("MooncakeXferResponseStatus", "FINISH", "CONTINUE", "ERROR"),
                "MooncakeXferMetadata.req_blocks",
                "envs",
                "vllm.envs:VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT",
            ),
        ),
        prefill_legs.HOOK,
        expects(f"{MODULE}:{WORKER}._layerwise", where=defines(f"{MODULE}:_use_layerwise")),
    ),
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
