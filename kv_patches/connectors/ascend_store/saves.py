"""Symptom: answers that come from vllm-ascend's store are wrong, on every server that shares it.

Cause: in the first releases a background thread reads a save's blocks after its step. By then a
preemption or a reset may have freed them, and another request filled them.

Rule: a save reads a block only while the block holds the KV of the save's key, as `stores.sending` says.
"""

from typing import Any

from kv_patches.connectors.ascend_store import releases
from kv_patches.runtime import ASCEND, Inner, Patch
from kv_patches.transfer.stores.sending import running


def put(inner: Inner[object], backend: object, *columns: Any) -> object:
    return queued.put(inner, *columns) if (queued := running.get()) else inner(*columns)


PATCH = Patch(
    name="worker.ascend-store-saves",
    symptom="With AscendStoreConnector, another request's KV is stored under a key, and answers stay wrong",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.20"),
    not_needed={"its steps wait for their saves": releases.WAITS_FOR_SAVES},
    needs=("worker.ascend-store-steps",),
    connector=releases.NAME,
)
