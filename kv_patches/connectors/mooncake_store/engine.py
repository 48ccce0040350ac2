"""The store connector's objects as far as the patch uses them, and what it adds to a step.

The additions are attributes that hold lists and numbers, so a worker without the package ignores them.
"""

from collections.abc import Iterator
from typing import Protocol, cast

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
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


class StoreMetadata(Protocol):
    requests: list[StoreJob]
    preempted_req_ids: set[str]


class StoreConnector(Protocol):
    kv_role: str
    connector_scheduler: object
    connector_worker: object


STORES_SEAMS = (
    f"{STORE}.connector:MooncakeStoreConnector",
    f"{CONNECTORS}.multi_connector:MultiConnector._connectors",
)


def stores(connector: object) -> Iterator[StoreConnector]:
    """`connector` if it is a store connector, or those below it if it is a `MultiConnector`."""
    # By name, so that a server with another connector does not import this one.
    modules = {cls.__module__ for cls in type(connector).__mro__}
    if f"{STORE}.connector" in modules:
        yield cast(StoreConnector, connector)
    elif f"{CONNECTORS}.multi_connector" in modules:
        for child in vars(connector)["_connectors"]:
            yield from stores(child)
