"""Symptom: answers that come from a Mooncake store are wrong, on every server that shares it.

Cause: a save names its blocks when its step is scheduled, and a background thread reads them later.
By then a preemption, a reset or a moving window may have freed them, and another request filled them.

Rule: a save reads a block only while the block holds the KV of the save's key. Each step tells the
workers which blocks the pool has given out. Before the step writes to any block, a worker takes those
out of its queued saves, and waits for a put that is reading one. The scheduler holds no block for a
save and awaits no report, so it schedules as it would without this patch.
"""

from kv_patches.connectors.mooncake_store import releases
from kv_patches.runtime import VLLM, Cure, Inner, Patch
from kv_patches.transfer.stores.sending import Addresses, running


def look_up(inner: Inner[list[int]], client: object, keys: list[str]) -> list[int]:
    states = inner(keys)
    if queued := running.get():
        queued.lookup_error = min(0, max(states, default=0))
    return states


def put(
    inner: Inner[object],
    client: object,
    keys: list[str],
    addresses: Addresses,
    sizes: Addresses,
    *config: object,
) -> object:
    if (queued := running.get()) is None:
        return inner(keys, addresses, sizes, *config)
    if queued.lookup_error:
        # The master does not answer. A put would only time out too, and a step might wait for it.
        return [queued.lookup_error] * len(keys)

    def put_some(some: list[str], *spans: Addresses) -> object:
        for each in config if len(some) < len(keys) else ():
            releases.keep_groups(each, keys, some)
        return inner(some, *spans, *config)

    results = queued.put(put_some, keys, addresses, sizes)
    # A key that is left out counts as saved, since a retry would find its KV gone as well.
    return [results.get(index, 0) for index in range(len(keys))]


PATCH = Patch(
    name="worker.store-saves",
    symptom="With MooncakeStoreConnector, another request's KV is stored under a key, and answers stay wrong",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/52360",
        "https://github.com/vllm-project/vllm/issues/51637",
        Cure("https://github.com/vllm-project/vllm/pull/52372"),
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.21,<0.28"),
    not_needed={**releases.ABSENT, "its MooncakeStoreConnector holds a save's blocks": releases.HOLDS_BLOCKS},
    needs=("worker.store-steps",),
    connector=releases.NAME,
)
