"""The store connector's objects as far as the patch uses them, and what it adds to a step.

The additions are attributes that hold lists and numbers, so a worker without the package ignores them.
"""

from typing import Protocol, cast

from kv_patches.scheduler.releases import CONNECTORS, MULTI_CONNECTOR, leaf_connectors

STORE = f"{CONNECTORS}.mooncake.store"

ALLOCATED = "kv_patches_allocated_blocks"
"""On a step's metadata: the blocks that the pool has given out since the step before."""
CORRECTION = "kv_patches_correction"
"""On a save that names more than its request has: its true `token_len_chunk` and `block_ids`."""

BlockIds = tuple[list[int], ...] | list[int]
"""One block table for each cache group. 0.21 has a single table."""


class StoreJob(Protocol):
    """The connector's `ReqMeta`: a load or a save."""

    req_id: str
    can_save: bool | None
    token_len_chunk: int
    block_ids: BlockIds


class MooncakeStoreMetadata(Protocol):
    requests: list[StoreJob]
    preempted_req_ids: set[str]


class StoreConnector(Protocol):
    kv_role: str
    connector_scheduler: object
    connector_worker: object


STORES_SEAMS = (
    f"{STORE}.connector:MooncakeStoreConnector",
    f"{MULTI_CONNECTOR}._connectors",
)


def stores(connector: object) -> list[StoreConnector]:
    """`connector` if it is a store connector, or those among its children."""
    # By name, so that a server with another connector does not import this one.
    return [
        cast(StoreConnector, leaf)
        for leaf in leaf_connectors(connector)
        if any(cls.__module__ == f"{STORE}.connector" for cls in type(leaf).__mro__)
    ]
