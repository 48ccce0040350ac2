"""Where vllm-omni keeps its connectors, and where the patches keep their state."""

from collections.abc import Callable
from typing import TypeVar

PACKAGE = "vllm_omni.distributed.omni_connectors"
TRANSFER_ENGINE = f"{PACKAGE}.connectors.mooncake_transfer_engine_connector"
SHARED_MEMORY = f"{PACKAGE}.connectors.shm_connector"
STORE = f"{PACKAGE}.connectors.mooncake_store_connector"

TE = "MooncakeTransferEngineConnector"
SHM = "SharedMemoryConnector"

MANY_SENDERS_UPSTREAM = "https://github.com/vllm-project/vllm-omni/pull/2731"

T = TypeVar("T")


def attached(owner: object, name: str, make: Callable[[], T]) -> T:
    """The attribute `name` of an engine object, made on first use. Racing threads get the same one."""
    state = vars(owner)
    return state[name] if name in state else state.setdefault(name, make())
