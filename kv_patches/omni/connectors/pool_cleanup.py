"""`cleanup(request_id)` frees that request's payloads in a transfer-engine sender's pool.

Symptom: the sender's pool fills up with payloads that were cleaned up.
Cause: the pool's table is keyed by `KEY@FROM_TO`, and with one argument `cleanup` looks the request's
id up as it is.
Rule: one argument frees the request's keys (see `keys`) on every edge, or the one key that it spells.
"""

from kv_patches.omni.connectors.declaration import TE, declare
from kv_patches.omni.connectors.keys import pool_keys, split_pool_key
from kv_patches.omni.connectors.protocols import TransferEngineConnector
from kv_patches.runtime import Inner, Side


def cleanup(
    inner: Inner[None],
    connector: TransferEngineConnector,
    request_id: str,
    from_stage: str | None = None,
    to_stage: str | None = None,
) -> None:
    # After each pull the connector passes a key of its own table, which needs no search.
    if from_stage is not None or to_stage is not None or request_id in connector._local_buffers:
        inner(request_id, from_stage, to_stage)
        return
    for key in pool_keys(connector, str(request_id)):
        if str(request_id) in split_pool_key(key):
            inner(key, None, None)


PATCH = declare(
    name="omni.pool-cleanup",
    symptom="cleanup(request_id) frees nothing in a transfer-engine sender, and its pool fills up",
    messages=("Pool exhausted, cannot put data size", "cleaned up stale buffer for"),
    connector=TE,
    cause="cleanup() looks for the request's id, but the pool is keyed by edge, so payloads stay until "
    "they expire",
    side=Side.SENDER,
)
