"""Symptom: answers that come from vllm-ascend's store are wrong, on every server that shares it.

Cause: in the first releases a background thread reads a save's blocks after its step. By then a
preemption or a reset may have freed them, and another request filled them.

Rule: a save reads a block only while the block holds the KV of the save's key, as `stores.sending` says.
"""

from kv_patches.connectors.ascend_store import releases
from kv_patches.runtime import ASCEND, Forwarder, Patch, state_of, wrap
from kv_patches.transfer.stores import sending


def _guard(thread: sending.SendingThread) -> None:
    backend = vars(thread)["m_store"] = Forwarder(vars(thread)["m_store"])
    wrap(backend, "put", state_of(thread, sending.QueuedSaves).put)


GUARD_PUTS = sending.thread_hook(
    releases.THREADS_MODULE,
    _guard,
    (f"{sending.THREAD}.m_store", f"{releases.BACKEND}.put(keys, ...)"),
    when=~releases.WAITS_FOR_SAVES,
)

PATCH = Patch(
    name="worker.ascend-store-saves",
    symptom="With AscendStoreConnector, another request's KV is stored under a key, and answers stay wrong",
    upstream=(),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.20"),
    not_needed={"its steps wait for their saves": releases.WAITS_FOR_SAVES},
    hooks=(*sending.step_hooks(releases.CONNECTOR, releases.THREADS_MODULE, releases.WORKER), GUARD_PUTS),
    needs=("worker.ascend-store-steps",),
    connector=releases.NAME,
)
