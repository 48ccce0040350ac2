"""Where the connector is, and the signs of what each release has mended."""

from typing import Any

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.runtime import Sign, defines, mentions
from kv_patches.transfer.releases import lacks

NAME = "MooncakeStoreConnector"
STORE = f"{CONNECTORS}.mooncake.store"
WORKER_MODULE = f"{STORE}.worker"
WORKER = f"{WORKER_MODULE}:MooncakeStoreWorker"
RENAMED = f"{CONNECTORS}.mooncake_store"


def _mentions(address: str, identifier: str) -> Sign:
    return mentions(f"{STORE}.{address}", identifier) | mentions(f"{RENAMED}.{address}", identifier)


ABSENT = {f"this build has no {NAME}": lacks(NAME)}
HOLDS_BLOCKS = _mentions("connector", "bind_gpu_block_pool")
READS_CURRENT_TABLES = _mentions("scheduler", "_apply_current_save_block_ids")
KNOWS_READMISSION = _mentions("scheduler:MooncakeStoreScheduler.build_connector_meta", "PREEMPTED")
REPORTS_EVERY_FAILURE = _mentions("worker", "_load_request")
BOUNDS_LOOKUPS = _mentions("worker", "_lookup_timeout_s")
RECORDS_PROGRESS = defines(f"{WORKER_MODULE}:KVCacheStoreSendingThread._saved_offset")
CUTS_WHOLE_HITS = ~_mentions("worker", "usable_length")
SHARES_KEYS_ACROSS_RANKS = defines(f"{WORKER}.put_step")
WAS_RENAMED = defines(RENAMED)
SAVES_IN_GET_FINISHED = _mentions("worker:MooncakeStoreWorker.get_finished", "can_save")


def block_sizes(worker: object) -> list[int]:
    groups = vars(worker).get("token_dbs", [worker])
    return [vars(each).get("store_layout", each).block_size for each in groups]


def cache_groups(worker: object) -> list[Any]:
    """0.21 has one group, and no list of them."""
    return getattr(worker, "_kv_cache_groups", [])


def receiving_threads(worker: object) -> list[Any]:
    return list(filter(None, vars(worker).get("kv_recv_threads") or [vars(worker).get("kv_recv_thread")]))


def client_owners(worker: object) -> list[Any]:
    """The objects that have Mooncake's client as their `store`."""
    return list(filter(None, (worker, vars(worker).get("store_service"))))


def keep_groups(config: object, keys: list[str], kept: list[str]) -> None:
    """Trims a put's `ReplicateConfig` to the keys that are kept, if it has a group for each key."""
    if (groups := getattr(config, "group_ids", None)) and isinstance(groups, list):
        by_key = dict(zip(keys, groups, strict=True))
        config.group_ids = [by_key[key] for key in kept]  # type: ignore[attr-defined]
