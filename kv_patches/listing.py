"""Where each patch is declared, so that a server imports only those of the engines that it has."""

import importlib
from collections.abc import Collection
from dataclasses import replace

from kv_patches.runtime.engines import ASCEND, OMNI, VLLM, Engine
from kv_patches.runtime.patch import Cure, Patch
from kv_patches.runtime.rows import Row, with_rows
from kv_patches.runtime.signs import installed

HOMES = {
    "scheduler.stale-output": (VLLM, "scheduler.general.stale_output"),
    "scheduler.kv-delivery": (VLLM, "scheduler.general.stale_output:KV_DELIVERY_PATCH"),
    "scheduler.kv-both-livelock": (VLLM, "scheduler.general.progress:LIVELOCK_PATCH"),
    "scheduler.parked-request": (VLLM, "scheduler.general.progress:PARKED_REQUEST_PATCH"),
    "scheduler.prompt-logprobs": (VLLM, "scheduler.general.stale_output:PROMPT_LOGPROBS_PATCH"),
    "scheduler.streaming-input": (VLLM, "scheduler.general.sessions:STREAMING_INPUT_PATCH"),
    "scheduler.queued-session": (VLLM, "scheduler.general.sessions:QUEUED_SESSION_PATCH"),
    "scheduler.session-hashes": (VLLM, "scheduler.general.session_hashes"),
    "scheduler.reused-id": (VLLM, "scheduler.general.stale_output:REUSED_ID_PATCH"),
    "scheduler.unwritten-blocks": (VLLM, "scheduler.general.unwritten_blocks"),
    "scheduler.hybrid-hits": (VLLM, "scheduler.hybrid_hits"),
    "scheduler.negative-counter": (VLLM, "scheduler.negative_counter"),
    "scheduler.runner-state": (VLLM, "scheduler.general.runner_state"),
    "scheduler.ascend-stale-output": (ASCEND, "scheduler.ascend.stale_output"),
    "scheduler.ascend-copies": (ASCEND, "scheduler.ascend.copies"),
    "scheduler.ascend-producer-preemption": (ASCEND, "scheduler.ascend.producer_preemption"),
    "scheduler.ascend-job-queue": (ASCEND, "scheduler.ascend.job_queue"),
    "scheduler.omni-deferred-frees": (OMNI, "scheduler.omni.deferred_frees"),
    "worker.observer": (VLLM, "scheduler.held_transfers"),
    "worker.block-ownership": (VLLM, "scheduler.block_ownership"),
    "worker.deferred-free": (VLLM, "scheduler.deferred_frees"),
    "worker.producer-deferred-free": (VLLM, "scheduler.deferred_frees:PRODUCER_PATCH"),
    "worker.window-deferred-free": (VLLM, "scheduler.deferred_frees:WINDOW_PATCH"),
    "worker.ascend-deferred-free": (ASCEND, "scheduler.ascend.deferred_frees"),
    "worker.preemption-storm": (VLLM, "scheduler.deferred_frees:STORM_PATCH"),
    "worker.failed-loads": (VLLM, "scheduler.failed_loads"),
    "worker.nan-logits": (VLLM, "scheduler.nan_logits"),
    "worker.load-deadlock": (VLLM, "scheduler.load_deadlock"),
    "worker.ascend-decode-only": (ASCEND, "scheduler.ascend.decode_only"),
    "worker.cpu-reports": (VLLM, "ranks.cpu_reports"),
    "worker.pipeline-reports": (VLLM, "ranks.pipeline_reports"),
    "worker.ascend-reports": (ASCEND, "ranks.ascend_reports"),
    "worker.rank-count": (VLLM, "ranks.rank_count"),
    "worker.ray-reports": (VLLM, "ranks.ray_reports"),
    "worker.multi-connector-count": (VLLM, "connectors.multi.count"),
    "worker.multi-connector-transfers": (VLLM, "connectors.multi.transfers"),
    "worker.nixl-parameters": (VLLM, "connectors.nixl.parameters"),
    "worker.ascend-parameters": (ASCEND, "connectors.ascend_mooncake.parameters"),
    "worker.pause-during-load": (VLLM, "transfer.handoff.pause"),
    "worker.kv-checksum": (VLLM, "transfer.checksum.checks"),
    "worker.window-hand-off": (VLLM, "transfer.handoff.window"),
    "worker.stand-in-media": (VLLM, "transfer.handoff.stand_ins"),
    "worker.mooncake-failures": (VLLM, "connectors.mooncake.failures"),
    "worker.mooncake-parameters": (VLLM, "connectors.mooncake.parameters"),
    "worker.mooncake-pulls": (VLLM, "connectors.mooncake.pulls"),
    "worker.mooncake-layouts": (VLLM, "connectors.mooncake.layouts"),
    "worker.mooncake-mamba-prompts": (VLLM, "connectors.mooncake.mamba_prompts"),
    "worker.mooncake-startup": (VLLM, "connectors.mooncake.startup"),
    "dcp.mooncake-pairing": (VLLM, "connectors.mooncake.pairing"),
    "worker.store-steps": (VLLM, "connectors.mooncake_store.steps"),
    "worker.store-saves": (VLLM, "connectors.mooncake_store.saves"),
    "worker.store-failures": (VLLM, "connectors.mooncake_store.failures"),
    "worker.offloading-saves": (VLLM, "connectors.offloading.saves"),
    "worker.offloading-loads": (VLLM, "connectors.offloading.loads"),
    "worker.offloading-failures": (VLLM, "connectors.offloading.failures"),
    "worker.simple-offload": (VLLM, "connectors.simple_offload.copies"),
    "worker.cache-keys": (VLLM, "connectors.lmcache.keys"),
    "worker.sync-mamba-loads": (VLLM, "connectors.other_caches.recurrent_states"),
    "worker.hf3fs-transfers": (VLLM, "connectors.hf3fs.transfers"),
    "worker.lmcache-mp": (VLLM, "connectors.lmcache.multiprocess"),
    "worker.moriio-loads": (VLLM, "connectors.moriio.loads"),
    "worker.hidden-states-aborts": (VLLM, "connectors.hidden_states.aborts"),
    "worker.nixl-failures": (VLLM, "connectors.nixl.failures"),
    "worker.nixl-leases": (VLLM, "connectors.nixl.leases"),
    "worker.nixl-peers": (VLLM, "connectors.nixl.peers"),
    "worker.nixl-blocks": (VLLM, "connectors.nixl.blocks"),
    "worker.ascend-hybrid-failures": (ASCEND, "connectors.ascend_hybrid.failures"),
    "worker.ascend-layerwise-failures": (ASCEND, "connectors.ascend_layerwise.failures"),
    "dcp.block-mapping": (ASCEND, "connectors.ascend_mooncake.block_mapping"),
    "dcp.tp-mapping": (ASCEND, "connectors.ascend_mooncake.tp_mapping"),
    "dcp.short-recompute": (ASCEND, "connectors.ascend_mooncake.short_recompute"),
    "worker.ascend-leases": (ASCEND, "connectors.ascend_mooncake.leases"),
    "worker.ascend-mamba-prompts": (ASCEND, "connectors.ascend_mooncake.mamba_prompts"),
    "worker.ascend-store-steps": (ASCEND, "connectors.ascend_store.steps"),
    "worker.ascend-store-saves": (ASCEND, "connectors.ascend_store.saves"),
    "worker.ascend-store-loads": (ASCEND, "connectors.ascend_store.loads"),
    "worker.ascend-store-failures": (ASCEND, "connectors.ascend_store.failures"),
    "worker.ascend-store-layerwise": (ASCEND, "connectors.ascend_store.layerwise"),
    "omni.many-senders": (OMNI, "omni.connectors.many_senders"),
    "omni.buffer-overrun": (OMNI, "omni.connectors.buffer_overrun"),
    "omni.blocked-receiver": (OMNI, "omni.connectors.blocked_receiver"),
    "omni.late-write": (OMNI, "omni.connectors.late_write"),
    "omni.spinning-sender": (OMNI, "omni.connectors.spinning_sender"),
    "omni.pool-cleanup": (OMNI, "omni.connectors.pool_cleanup"),
    "omni.shm-read": (OMNI, "omni.connectors.shm_read"),
    "omni.shm-cleanup": (OMNI, "omni.connectors.shm_cleanup"),
    "omni.abort-leak": (OMNI, "omni.connectors.abort_leak"),
    "omni.store-soft-pin": (OMNI, "omni.connectors.store_soft_pin"),
    "omni.store-return-code": (OMNI, "omni.connectors.store_return_code"),
    "omni.standalone": (OMNI, "omni.standalone.adapter"),
}
"""Each patch's engine and module, with the declaration's name if that is not `PATCH`."""

ADAPTERS = {
    "scheduler.ascend.adapter": ASCEND,
    "scheduler.omni.adapter": OMNI,
    "scheduler.adapter": VLLM,
    "ranks.adapter": VLLM,
    "connectors.mooncake.adapter": VLLM,
    "connectors.mooncake_store.adapter": VLLM,
    "connectors.offloading.adapter": VLLM,
    "connectors.simple_offload.adapter": VLLM,
    "connectors.lmcache.adapter": VLLM,
    "connectors.hf3fs.adapter": VLLM,
    "connectors.other_caches.adapter": VLLM,
    "connectors.moriio.adapter": VLLM,
    "connectors.hidden_states.adapter": VLLM,
    "connectors.nixl.adapter": VLLM,
    "connectors.ascend_hybrid.adapter": ASCEND,
    "connectors.ascend_layerwise.adapter": ASCEND,
    "connectors.ascend_mooncake.adapter": ASCEND,
    "connectors.ascend_store.adapter": ASCEND,
    # These two come after the connectors, since they go by what the engine gets from those.
    "transfer.adapter": VLLM,
    "connectors.multi.adapter": VLLM,
    # After the connectors, since it asks whether a load is a hand-off's before they clear the flag.
    "transfer.checksum.adapter": VLLM,
    "omni.connectors.adapter": OMNI,
    "omni.standalone.adapter": OMNI,
}
"""The modules that have `ROWS`, from the lowest layer up, each with the engine that it needs.

A later adapter is given a new object after the earlier ones, and its rules run outside theirs.
"""

NEEDS_FROM_ABOVE = {
    "scheduler.ascend-producer-preemption": ("worker.ascend-store-steps",),
    "worker.block-ownership": ("worker.ascend-store-loads",),
    "worker.deferred-free": ("worker.store-saves",),
    "worker.window-deferred-free": ("worker.store-saves",),
    "worker.preemption-storm": ("worker.store-saves",),
    "worker.load-deadlock": ("worker.stand-in-media",),
}
"""What a patch needs of a higher layer, which its own declaration may not name."""

BACKPORTS_WITHOUT_A_LINK = {
    "scheduler.session-hashes",
    "worker.multi-connector-count",
    "worker.offloading-loads",
    "worker.nixl-blocks",
    "worker.ascend-mamba-prompts",
    "omni.store-return-code",
}
"""A later release has the rule of each, and no longer its fault, but the pull request is not known."""


def load(engines: Collection[Engine]) -> tuple[Patch, ...]:
    """A patch of any other engine has only its name, which KV_PATCHES and other patches may mention."""
    patches = [
        _declared(home) if engine in engines else Patch(name, "", (), engine, "", (), {})
        for name, (engine, home) in HOMES.items()
    ]
    # The commands load every adapter, and a plugin's may have rows of a patch that vLLM alone has too.
    adapters = [
        [replace(row, when=installed(engine) & row.when) for row in rows_of(name)]
        for name, engine in ADAPTERS.items()
        if engine in engines
    ]
    return with_rows(patches, adapters)


def rows_of(adapter: str) -> tuple[Row, ...]:
    rows: tuple[Row, ...] = importlib.import_module(f"kv_patches.{adapter}").ROWS
    return rows


def _declared(home: str) -> Patch:
    module, _, name = home.partition(":")
    patch: Patch = vars(importlib.import_module(f"kv_patches.{module}"))[name or "PATCH"]
    is_backport = Cure in map(type, patch.upstream) or patch.name in BACKPORTS_WITHOUT_A_LINK
    needs = (*patch.needs, *NEEDS_FROM_ABOVE.get(patch.name, ()))
    return replace(patch, needs=needs, is_backport=is_backport)
