"""Keeps a stage's payloads in its outgoing connector until the next stage fetches them.

- A discarded request leaves no payload, whether the discard comes before its put or after.
- When the pool is full, payloads that nobody has fetched for a while make way for the new one.
"""

import threading
import time
from collections import deque

from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.runtime import logger

GRACE_S = 3.0
"""How long a payload is safe from being pushed out of a full pool."""
_PAUSE_S = 0.1


class Outbox:
    def __init__(self, connector: TransferEngineConnector, stage_id: int) -> None:
        self._connector, self._stage_id = connector, stage_id
        self._edge = (str(stage_id), str(stage_id + 1))
        self._lock = threading.Lock()
        # A put follows its discard within a step or two, if at all.
        self._discarded: deque[str] = deque(maxlen=1024)

    def put(self, key: str, payload: object) -> None:
        deadline = time.monotonic() + GRACE_S + 1
        while not self._stored(key, payload):
            if time.monotonic() > deadline or not self._make_room():
                logger.error("kv-patches: the payload %r is lost. Is memory_pool_size large enough?", key)
                return

    def discard(self, request_id: str) -> None:
        key = payload_key(request_id, self._stage_id)
        with self._lock:
            self._discarded.append(key)
            self._connector.cleanup(key, *self._edge)

    def _stored(self, key: str, payload: object) -> bool:
        with self._lock:
            return key in self._discarded or self._connector.put(*self._edge, key, payload)[0]

    def _make_room(self) -> bool:
        """Evicts payloads older than `GRACE_S`, or waits a moment. False if trying again cannot help."""
        connector = self._connector
        if not hasattr(connector, "buffer_ttl_seconds"):
            # Only Mooncake's connector has a sweep that can be told what is stale.
            time.sleep(_PAUSE_S)
            return True
        if not (held := len(connector._local_buffers)):
            return False
        usual, connector.buffer_ttl_seconds = connector.buffer_ttl_seconds, GRACE_S
        try:
            connector._cleanup_stale_buffers()
        finally:
            connector.buffer_ttl_seconds = usual
        if len(connector._local_buffers) == held:
            time.sleep(_PAUSE_S)
        return True


def payload_key(request_id: str, stage_id: int) -> str:
    """The connector key of a request's payload, as vllm-omni's model runners make it."""
    return f"{request_id}_{stage_id}_0"
