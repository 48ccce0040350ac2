"""The optional fields of a pull and of its answers, and how a prefill worker refuses a request.

A stock peer skips the fields that it does not know. A patched one finds them on the decoded message, as None
if they were not sent.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from kv_patches.connectors.mooncake import releases
from kv_patches.connectors.mooncake.protocols import RouterSocket, VllmMooncakeWorker, XferMetadata
from kv_patches.engine.added_fields import CHECKSUM, PROMPT, SHARDING, WITHDRAWN
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer.handoff.fingerprint import Fingerprint
from kv_patches.transfer.refusals import REFUSED

PULL_FIELDS: dict[str, Any] = {
    SHARDING: tuple[int, int, int],
    releases.PP_SIZE: int,
    PROMPT: dict[str, Fingerprint],
    WITHDRAWN: list[str],
}
ANSWER_FIELDS: dict[str, Any] = {PROMPT: dict[str, Fingerprint], CHECKSUM: dict[str, str]}

Fill = Callable[[VllmMooncakeWorker, Any], object]
"""Gives a field's value, from the decode worker and the pull that it is about to send."""


class ExtendedCodec:
    """Takes the place of a worker's encoder, and gives the worker decoders that know the fields."""

    def __init__(self, worker: VllmMooncakeWorker) -> None:
        import msgspec

        def extended(stock: Any, kinds: dict[str, Any]) -> type:
            fields = [
                (name, kinds[name] | None, None) for name in kinds if name not in stock.__struct_fields__
            ]
            return msgspec.defstruct(stock.__name__, fields, bases=(stock,))

        self._as_dict: Callable[..., dict[str, object]] = msgspec.structs.asdict
        self._worker, self._stock, module = worker, worker._encoder, releases.module()
        self._pull_class = extended(module.MooncakeXferMetadata, PULL_FIELDS)
        self.fills: dict[str, Fill] = {}
        worker._encoder = self
        worker._xfer_meta_decoder = msgspec.msgpack.Decoder(self._pull_class)
        worker._xfer_resp_decoder = msgspec.msgpack.Decoder(
            extended(module.MooncakeXferResponse, ANSWER_FIELDS)
        )

    def encode(self, message: Any) -> Any:
        if type(message) is self._pull_class.__base__:
            added = {name: fill(self._worker, message) for name, fill in self.fills.items()}
            message = self._pull_class(**self._as_dict(message), **added)
        return self._stock.encode(message)


def extend(worker: VllmMooncakeWorker) -> ExtendedCodec:
    return state_of(worker, ExtendedCodec)


def in_each_pull(field: str, fill: Fill) -> Callable[[VllmMooncakeWorker], None]:
    """The callback that has a new worker send this one of `PULL_FIELDS`."""
    return lambda worker: extend(worker).fills.update({field: fill})


class Answering:
    """The socket on which the connector answers one pull. It adds what the rules have noted."""

    def __init__(self, worker: VllmMooncakeWorker, socket: RouterSocket, pull: XferMetadata) -> None:
        self.worker, self._socket, self.pull = worker, socket, pull
        self.added: dict[str, dict[str, Any]] = {}
        """The value of each of `ANSWER_FIELDS` that is to be sent."""
        self._refused: dict[str, str] = {}

    def refuse(self, request_id: str, reason: str) -> None:
        """The connector is given no blocks for the request, so it counts it as sent and frees its KV."""
        transfer_id, blocks = self.pull.req_blocks[request_id]
        if any(each != [] for each in blocks):
            logger.error("kv-patches: %s (request %r)", reason, request_id)
            if self.worker.tp_rank == 0 and self.pull.remote_tp_rank == 0:
                REFUSED.record("%s", reason)
            self.pull.req_blocks[request_id] = transfer_id, []
            self._refused[request_id] = f"kv-patches: {reason}"

    def refuse_layout(self, reason: str) -> None:
        for request_id in self.pull.req_blocks:
            self.refuse(request_id, f"MooncakeConnector cannot transfer KV {reason}")

    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None:
        if self.added or self._refused:
            answer = self.worker._xfer_resp_decoder.decode(frames[1])
            for field, value in self.added.items():
                setattr(answer, field, value)
            if refused := [name for name in answer.ok_reqs or () if name in self._refused]:
                answer.ok_reqs = [name for name in answer.ok_reqs if name not in refused]
                answer.err_reqs = [*(answer.err_reqs or ()), *refused]
                # The connector's own reason may be a failed write, which the decode rank must hear of.
                answer.err_msg = "; ".join(filter(None, (self._refused[refused[0]], answer.err_msg)))
            frames = frames[0], self.worker._encoder.encode(answer)
        await self._socket.send_multipart(frames)


answering: ContextVar[Answering] = ContextVar("answering")
"""Set in the prefill worker's task that answers a pull."""


def amend_answers(
    inner: Inner[Awaitable[None]],
    worker: VllmMooncakeWorker,
    identity: bytes,
    sock: RouterSocket,
    meta: XferMetadata,
) -> Awaitable[None]:
    answering.set(Answering(worker, sock, meta))
    return inner(identity, answering.get(), meta)
