"""Where each patch comes from, and what it changes for a request that has no fault.

Such a request is one that stock serves rightly. It may still be preempted or aborted, or meet a full pool.
`status` and the catalogue show these sentences.
"""

from kv_patches.runtime import Patch

_NOTHING = "Nothing."
_CHECKED = "Its parameters are checked, and it is compared with a fingerprint of its prompt."
_DEFERRED = "Its blocks return to the pool only when the steps in flight have ended."
_CUT = "A hybrid model's prompt loses its last token on arrival, and not after the cache lookup."
_PLANNED = "Its reads are planned by this package, and not by the connector."
_STORE_STEPS = "It is saved only as far as it is computed, and a whole hit may be one block shorter."
_STORE_SAVES = "Its step waits if a save is still reading one of its blocks."
_STORE_FAILURES = "A lookup that is slower than `lookup_timeout_s` counts as a miss."
_STAGE_REPORTS = "Every PP stage's report on its transfer reaches the scheduler."

WITHOUT_A_FAULT = {
    "scheduler.stale-output": "If it is preempted, it resumes only when its output in flight has come.",
    "scheduler.kv-delivery": "If a producer preempts it, its output in flight is computed again.",
    "scheduler.kv-both-livelock": "If a preemption leaves nothing running, it may wait for the next token.",
    "scheduler.parked-request": "If it is preempted, it queues behind requests whose KV has arrived.",
    "scheduler.prompt-logprobs": _NOTHING,
    "scheduler.streaming-input": "A session's output past a preemption or the end of a turn is dropped.",
    "scheduler.queued-session": _NOTHING,
    "scheduler.session-hashes": "A session's block hashes are made again when a turn drops a hashed token.",
    "scheduler.reused-id": _NOTHING,
    "scheduler.unwritten-blocks": _NOTHING,
    "scheduler.hybrid-hits": "On a hybrid model, its prefix hit or a chunk of its prefill may be shorter.",
    "scheduler.negative-counter": _NOTHING,
    "scheduler.runner-state": "With PP or drafts, it may wait or lose its drafts after it has missed a step.",
    "scheduler.ascend-stale-output": "If it is preempted there, its output in flight is computed again.",
    "scheduler.ascend-copies": "Where a scheduler's copy is out of date, vLLM's own code schedules it.",
    "scheduler.ascend-producer-preemption": "A prefill server whose pool is full may preempt it.",
    "scheduler.ascend-job-queue": _NOTHING,
    "scheduler.omni-deferred-frees": "Its deferred blocks return to the pool.",
    "worker.observer": _NOTHING,
    "worker.block-ownership": "If it is aborted during its load, its blocks wait for a save too.",
    "worker.deferred-free": _DEFERRED,
    "worker.producer-deferred-free": _DEFERRED,
    "worker.window-deferred-free": "Blocks that leave its window return when the steps in flight end.",
    "worker.ascend-deferred-free": _DEFERRED,
    "worker.preemption-storm": "It is not preempted while deferred blocks are about to return.",
    "worker.failed-loads": _NOTHING,
    "worker.load-deadlock": "Its load waits until its prompt has room, and then it goes before the queue.",
    "worker.ascend-decode-only": _NOTHING,
    "worker.cpu-reports": "Every rank's report on its transfer reaches the scheduler.",
    "worker.pipeline-reports": _STAGE_REPORTS,
    "worker.ascend-reports": _STAGE_REPORTS,
    "worker.rank-count": _NOTHING,
    "worker.ray-reports": _STAGE_REPORTS,
    "worker.multi-connector-count": "Its transfers are awaited from as many ranks as the children state.",
    "worker.multi-connector-transfers": "A report of its save waits until the ranks know of its end.",
    "worker.nixl-parameters": _CHECKED,
    "worker.ascend-parameters": _CHECKED,
    "worker.pause-during-load": _NOTHING,
    "worker.nan-logits": "Nothing, unless the engine counts NaNs: then a store's saves wait for the device.",
    "worker.kv-checksum": "Nothing, unless `kv_checksum` is set or it asks: then both servers sum its KV.",
    "worker.window-hand-off": "With a sliding window, its hand-off may have one more block.",
    "worker.stand-in-media": "With embeddings for an image, it may load what the prefix cache has.",
    "worker.mooncake-failures": "Its pull is sent only when the prefill worker has accepted the connection.",
    "worker.mooncake-parameters": _CHECKED,
    "worker.mooncake-pulls": "Its pull waits for the prefill in a task of its own, and not in a sender.",
    "worker.mooncake-layouts": "Its pull is checked against the prefill worker's layout.",
    "worker.mooncake-mamba-prompts": _CUT,
    "worker.mooncake-startup": _NOTHING,
    "dcp.mooncake-pairing": "Its pull names the decode server's DCP settings.",
    "worker.store-steps": _STORE_STEPS,
    "worker.store-saves": _STORE_SAVES,
    "worker.store-failures": _STORE_FAILURES,
    "worker.offloading-saves": "It is saved only as far as it is computed, and its step may wait for a save.",
    "worker.offloading-loads": "Its load waits for its own saves, and part of a hit may be computed.",
    "worker.offloading-failures": _NOTHING,
    "worker.simple-offload": "It gets no hit after a local hit that is not aligned.",
    "worker.cache-keys": "With an adapter, media or a salt, it misses what a stock server has stored.",
    "worker.lmcache-mp": _STORE_SAVES,
    "worker.sync-mamba-loads": _NOTHING,
    "worker.hf3fs-transfers": _STORE_SAVES,
    "worker.moriio-loads": "Its parameters are checked before its KV is offered.",
    "worker.hidden-states-aborts": _NOTHING,
    "worker.nixl-failures": _NOTHING,
    "worker.nixl-leases": "Its load ends one round trip later, when its lease has been confirmed.",
    "worker.nixl-peers": "Its load fails if the prefill server is silent for `kv_load_timeout`.",
    "worker.nixl-blocks": _CUT,
    "worker.ascend-hybrid-failures": _NOTHING,
    "worker.ascend-layerwise-failures": "It gets heartbeats and a question, and may hold a step up.",
    "dcp.block-mapping": _PLANNED,
    "dcp.tp-mapping": _PLANNED,
    "dcp.short-recompute": _NOTHING,
    "worker.ascend-leases": "Each read of its KV comes with a question to the prefill server.",
    "worker.ascend-mamba-prompts": _CUT,
    "worker.ascend-store-steps": _STORE_STEPS,
    "worker.ascend-store-saves": _STORE_SAVES,
    "worker.ascend-store-loads": "Its blocks are not held for a save that its own step has waited for.",
    "worker.ascend-store-failures": _STORE_FAILURES,
    "worker.ascend-store-layerwise": "It takes no hit from the store if a layerwise peer will write it.",
    "omni.many-senders": "Its payload's metadata is checked.",
    "omni.buffer-overrun": "Its payload's size is checked against the receiver's buffer.",
    "omni.blocked-receiver": "Its queries use connections that the connector's threads share.",
    "omni.late-write": "On a stage that also sends, its payload is pulled through a second transfer engine.",
    "omni.spinning-sender": "Over TCP, the sender sleeps while it writes its payload.",
    "omni.pool-cleanup": "Its unread payloads are dropped when it is cleaned up.",
    "omni.shm-read": "Its segment is checked against its handle before it is read.",
    "omni.shm-cleanup": "Its unread segments are removed when it is cleaned up.",
    "omni.abort-leak": "Once it is aborted or answered, its unread payloads are dropped.",
    "omni.store-soft-pin": _NOTHING,
    "omni.store-return-code": _NOTHING,
    "omni.standalone": "Nothing, unless the server has `--standalone`.",
}


def origin(patch: Patch) -> str:
    """A backport is only a part if its fault is still in the engine's newest release."""
    if not patch.is_backport:
        return "our own"
    return "a backport in part" if patch.engine.releases[-1] in patch.tested else "a backport"
