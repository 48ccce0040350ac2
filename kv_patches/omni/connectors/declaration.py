"""Where vllm-omni keeps its connectors, and what the declarations of their patches share."""

import functools

from kv_patches.runtime import OMNI, Patch

PACKAGE = "vllm_omni.distributed.omni_connectors"
TRANSFER_ENGINE = f"{PACKAGE}.connectors.mooncake_transfer_engine_connector"
SHARED_MEMORY = f"{PACKAGE}.connectors.shm_connector"
STORE = f"{PACKAGE}.connectors.mooncake_store_connector"

TE = "MooncakeTransferEngineConnector"
SHM = "SharedMemoryConnector"
STORE_CONNECTOR = "MooncakeStoreConnector"

MANY_SENDERS_UPSTREAM = "https://github.com/vllm-project/vllm-omni/pull/2731"

declare = functools.partial(
    Patch, upstream=(), engine=OMNI, offered=">=0.18", tested=OMNI.tested(), not_needed={}
)
