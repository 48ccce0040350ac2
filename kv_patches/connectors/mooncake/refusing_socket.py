"""How a prefill worker refuses a request of a pull, and still frees its KV.

The stock code is given no blocks for the request, so it counts the request as sent. This socket then turns
that part of its answer into an error.
"""

from collections.abc import Collection
from typing import Protocol

from kv_patches.connectors.mooncake.failures import PullResponse
from kv_patches.connectors.mooncake.pull_fields import Encoder


class RouterSocket(Protocol):
    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None: ...


class _ResponseDecoder(Protocol):
    def decode(self, message: bytes) -> PullResponse: ...


class AnsweringWorker(Protocol):
    _encoder: Encoder
    _xfer_resp_decoder: _ResponseDecoder


class RefusingSocket:
    def __init__(
        self, worker: AnsweringWorker, socket: RouterSocket, refused: Collection[str], message: str
    ) -> None:
        self._worker, self._socket, self._refused, self._message = worker, socket, refused, message

    async def send_multipart(self, frames: tuple[bytes, bytes]) -> None:
        identity, response = frames[0], self._worker._xfer_resp_decoder.decode(frames[1])
        if refused := [request for request in response.ok_reqs or () if request in self._refused]:
            response.ok_reqs = [request for request in response.ok_reqs or () if request not in refused]
            response.err_reqs, response.err_msg = [*(response.err_reqs or ()), *refused], self._message
        await self._socket.send_multipart((identity, self._worker._encoder.encode(response)))
