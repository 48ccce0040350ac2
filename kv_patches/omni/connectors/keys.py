"""Which request a connector key belongs to.

vllm-omni makes a key for the edge FROM -> TO in one of four ways:

    omni_FROM_to_TO_kv_cache_ID       a KV cache
    ID_FROM_0_SENDER_RECEIVER         one rank's shard of a KV cache
    ID_FROM_CHUNK                     a chunk, or a whole stage output
    ID                                anything else

Every key has exactly one owner: the first of these forms that fits decides. So an id that merely
starts or ends like another never owns its keys.
"""

import functools
import re

from kv_patches.omni.connectors.protocols import TransferEngineConnector


def owner(key: str, from_stage: str, to_stage: str) -> str:
    found = _forms(str(from_stage), str(to_stage)).fullmatch(key)
    return found[found.lastindex or 0] if found else key


def pool_keys(connector: TransferEngineConnector, containing: str) -> list[str]:
    with connector._local_buffers_lock:
        return [key for key in connector._local_buffers if containing in key]


def split_pool_key(pool_key: str) -> tuple[str, str]:
    """The key that was put, and its owner, from the transfer-engine connector's `KEY@FROM_TO`."""
    key, _, edge = pool_key.rpartition("@")
    # A stage's name may hold an underscore itself.
    readings = (owner(key, edge[:i], edge[i + 1 :]) for i, char in enumerate(edge) if char == "_")
    return key, min(readings, key=len, default=key)


@functools.lru_cache(maxsize=64)
def _forms(from_stage: str, to_stage: str) -> re.Pattern[str]:
    source, target = re.escape(from_stage), re.escape(to_stage)
    # An edge may name its stages, while chunk keys number them.
    stage = source if from_stage.isdigit() else f"(?:{source}|[0-9]+)"
    return re.compile(
        f"omni_{source}_to_{target}_kv_cache_(.+)|(.+?)_{stage}_0_[0-9]+_[0-9]+|(.+?)_{stage}_[0-9]+",
        re.DOTALL,
    )
