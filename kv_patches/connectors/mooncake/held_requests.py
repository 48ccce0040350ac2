"""Which request a prefill worker holds under each transfer id, when a router repeats a leg.

The connector's table assumes one prefill request and one decode request for each id. Here:

1. A request is not freed while a write reads it, however many pulls have been served.
2. Of two finished requests under one id the newer is kept, as on stock, and the older is freed.
3. An aborted request takes no other out of the table, and no entry stops the others of its step.
4. KV has expired if its request was held, and has left the table without having been sent.
"""

import asyncio
import contextlib
import copy
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Collection, Iterator

from kv_patches.connectors.mooncake.protocols import SendMeta, VllmMooncakeStep, VllmMooncakeWorker
from kv_patches.runtime import Inner

REMEMBERED = 1 << 15
_OUT_OF_REACH = 1 << 30
_NOTHING_TO_SEND = float("-inf")


class HeldRequests:
    """The finished requests whose KV one prefill worker holds. Only its sender loop uses this."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        self._worker = worker
        self._writes: Counter[int] = Counter()
        self._used: OrderedDict[str, float] = OrderedDict()
        """The ids that have had a request, and since when its KV has waited to be sent."""

    def get(self, transfer_id: str) -> SendMeta | None:
        entry = self._worker.reqs_need_send.get(transfer_id)
        return entry if entry and entry.ready.is_set() else None

    def was_used(self, transfer_id: str) -> bool:
        return transfer_id in self._used

    def has_expired(self, transfer_id: str, timeout: float) -> bool:
        """Whether this id's KV has expired unsent. As upstream does, it forgets that a timeout later."""
        forgets_at = self._used.get(transfer_id, _NOTHING_TO_SEND) + 2 * timeout
        return (
            transfer_id not in self._worker.reqs_need_send and asyncio.get_running_loop().time() < forgets_at
        )

    def note_use(self, transfer_id: str, held_since: float = _NOTHING_TO_SEND) -> None:
        self._used[transfer_id] = held_since
        self._used.move_to_end(transfer_id)
        if len(self._used) > REMEMBERED:
            self._used.popitem(last=False)

    async def record(self, stock: Inner[Awaitable[None]], news: VllmMooncakeStep) -> None:
        """`stock` is the worker's `record_send_reqs`, which never yields to the loop."""
        table, one = self._worker.reqs_need_send, copy.copy(news)
        one.reqs_not_processed = set()
        for request_id, (transfer_id, blocks) in news.reqs_to_send.items():
            if blocks and (older := self.get(transfer_id)) and older.p_req_id != request_id:
                del table[transfer_id]
                self._free_if_done(older)
            # The first makes the entry, which the second expects.
            for each in (blocks,) if transfer_id in table else (blocks[:0], blocks):
                one.reqs_to_send = {request_id: (transfer_id, each)}
                await stock(one)
            if blocks:
                self.note_use(transfer_id, asyncio.get_running_loop().time())
        for transfer_id in news.reqs_not_processed:
            if not self.get(transfer_id):
                table.pop(transfer_id, None)

    @contextlib.contextmanager
    def writing(self, entries: Collection[SendMeta]) -> Iterator[None]:
        """Keeps these entries during a write, out of reach of both the connector's count and its expiry."""
        for entry in entries:
            self._writes[id(entry)] += 1
            entry.sending += 1
            entry.sent -= _OUT_OF_REACH
        try:
            yield
        finally:
            for entry in entries:
                entry.sent += _OUT_OF_REACH
                self._writes[id(entry)] -= 1
                if not self._writes[id(entry)]:
                    del self._writes[id(entry)]
                    entry.sending = 0  # An error in a write leaves the connector's own count behind.
                    self._free_if_done(entry)

    def _free_if_done(self, entry: SendMeta) -> None:
        if id(entry) in self._writes:
            return
        if self.get(entry.transfer_id) is entry:
            if not 0 < entry.need_send <= entry.sent:
                return
            del self._worker.reqs_need_send[entry.transfer_id]
            self.note_use(entry.transfer_id)
        self._worker.finished_sending_reqs.add(entry.p_req_id)
