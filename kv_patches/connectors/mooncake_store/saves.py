"""Symptom: answers that come from a Mooncake store are wrong, on every server that shares it.

Cause: a save names its blocks when its step is scheduled, and a background thread reads them later.
By then a preemption, a reset or a moving window may have freed them, and another request filled them.

Rule: a save reads a block only while the block holds the KV of the save's key. Each step tells the
workers which blocks the pool has given out. Before the step writes to any block, a worker takes those
out of its queued saves, and waits for a put that is reading one. The scheduler holds no block for a
save and awaits no report, so it schedules as it would without this patch.
"""

import ast

from kv_patches.connectors.mooncake_store import scheduler_side, worker_side
from kv_patches.connectors.mooncake_store.engine import STORE
from kv_patches.runtime import VLLM, Cure, Patch, Sign, mentions
from kv_patches.runtime.build import Build
from kv_patches.worker import preemption_order

_RENAMED = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store"
_HOLDS_BLOCKS = "bind_gpu_block_pool"


def _has_no_store(build: Build) -> bool:
    """The factory names every connector, wherever its code lies."""
    factory = build.source.find("vllm.distributed.kv_transfer.kv_connector.factory")
    return factory is not None and "'MooncakeStoreConnector'" not in ast.unparse(factory)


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
    not_needed={
        "this build has no MooncakeStoreConnector": Sign(_has_no_store),
        "its MooncakeStoreConnector holds a save's blocks": mentions(f"{STORE}.connector", _HOLDS_BLOCKS)
        | mentions(f"{_RENAMED}.connector", _HOLDS_BLOCKS),
    },
    hooks=(scheduler_side.HOOK, *worker_side.HOOKS, preemption_order.HOOK),
    connector="MooncakeStoreConnector",
)
