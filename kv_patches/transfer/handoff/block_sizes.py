"""Asks a NIXL prefill server for its block size, with the request that starts a worker's handshake.

A hand-off that gives no number of tokens may have more blocks than the prompt needs here. Then it is
either another prompt's, or from a server with smaller blocks, which the connector can read.
"""

import time
from typing import Any

ANSWER_SECONDS = 5
"""As long as a worker waits for a handshake."""


class BlockSizeQuestion:
    """One request for a prefill server's block size. It never blocks, so the scheduler polls it."""

    def __init__(self, host: str, port: int, first_rank: tuple[int, ...]) -> None:
        import msgspec
        import zmq
        from vllm.utils.network_utils import is_valid_ipv6_address, make_zmq_path

        self.size: int | None = None
        """None if the server has not said."""
        self._deadline = time.monotonic() + ANSWER_SECONDS
        self._socket: Any = zmq.Context.instance().socket(zmq.DEALER)
        try:
            self._socket.setsockopt(zmq.LINGER, 0)
            self._socket.setsockopt(zmq.IPV6, is_valid_ipv6_address(host))
            self._socket.connect(make_zmq_path("tcp", host, port))
            request = msgspec.msgpack.encode((b"get_meta_msg", *first_rank))
            self._socket.send_multipart([b"", request], zmq.NOBLOCK)
        except (zmq.ZMQError, ValueError):
            self.close()

    def is_open(self) -> bool:
        import msgspec
        import zmq

        if self._socket.closed:
            return False
        try:
            handshake = msgspec.msgpack.decode(self._socket.recv_multipart(zmq.NOBLOCK)[1])
            rank = msgspec.msgpack.decode(handshake["agent_metadata_bytes"])
            self.size = int(rank["block_size"] * rank.get("physical_blocks_per_logical_kv_block", 1))
        except zmq.Again:
            if time.monotonic() < self._deadline:
                return True
        except (msgspec.DecodeError, LookupError, TypeError, ValueError):
            self.size = None
        self.close()
        return False

    def close(self) -> None:
        self._socket.close()
