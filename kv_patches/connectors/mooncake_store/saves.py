"""Symptom: answers that come from a Mooncake store are wrong, on every server that shares it.

Cause: a save names its blocks when its step is scheduled, and a background thread reads them later.
By then a preemption, a reset or a moving window may have freed them, and another request filled them.

Rule: a save reads a block only while the block holds the KV of the save's key. Each step tells the
workers which blocks the pool has given out. Before the step writes to any block, a worker takes those
out of its queued saves, and waits for a put that is reading one. The scheduler holds no block for a
save and awaits no report, so it schedules as it would without this patch.
"""

from collections.abc import Callable
from types import ModuleType

from kv_patches.connectors.mooncake_store import releases
from kv_patches.runtime import VLLM, Cure, Forwarder, Hook, Patch, own_class, state_of, wrap
from kv_patches.transfer.stores import sending
from kv_patches.transfer.stores.sending import THREAD, Addresses, QueuedSaves, SendingThread

_GROUPS = "group_ids"


class _Puts:
    def __init__(self, thread: SendingThread) -> None:
        self._queued = state_of(thread, QueuedSaves)
        self._lookup_error = 0
        client = vars(thread)["store"] = Forwarder(vars(thread)["store"])
        wrap(client, "batch_is_exist", self._look_up)
        wrap(client, "batch_put_from_multi_buffers", self._put)

    def _look_up(self, look_up: Callable[[list[str]], list[int]], keys: list[str]) -> list[int]:
        states = look_up(keys)
        self._lookup_error = min(0, max(states, default=0))
        return states

    def _put(
        self,
        put: Callable[..., object],
        keys: list[str],
        addresses: Addresses,
        sizes: Addresses,
        *config: object,
    ) -> list[int]:
        if self._lookup_error:
            # The master does not answer. A put would only time out too, and a step might wait for it.
            return [self._lookup_error] * len(keys)

        def put_some(some: list[str], *spans: Addresses) -> object:
            for each in config if len(some) < len(keys) else ():
                _keep_groups(each, keys, some)
            return put(some, *spans, *config)

        results = self._queued.put(put_some, keys, addresses, sizes)
        # A key that is left out counts as saved, since a retry would find its KV gone as well.
        return [results.get(index, 0) for index in range(len(keys))]


def _keep_groups(config: object, keys: list[str], kept: list[str]) -> None:
    """Trims the put's `ReplicateConfig` to the keys that are kept, if it has a group for each key."""
    groups = getattr(config, _GROUPS, None)
    if groups and isinstance(groups, list):
        by_key = dict(zip(keys, groups, strict=True))
        setattr(config, _GROUPS, [by_key[key] for key in kept])


GUARD_PUTS = sending.thread_hook(
    releases.WORKER_MODULE, _Puts, (f"{THREAD}.store",), when=~releases.READS_CURRENT_TABLES
)


def _patch_progress(module: ModuleType) -> None:
    wrap(own_class(module, THREAD), "_record_saved", sending.unless_cancelled)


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
    hooks=(
        *sending.step_hooks(releases.CONNECTOR, releases.WORKER_MODULE, releases.WORKER),
        GUARD_PUTS,
        Hook(
            releases.WORKER_MODULE,
            _patch_progress,
            (f"{THREAD}._record_saved(req_id, token_len)",),
            releases.RECORDS_PROGRESS,
        ),
    ),
    needs=("worker.store-steps",),
    connector=releases.NAME,
)
