"""How `MultiConnector` differs between releases."""

from kv_patches.engine.addresses import MULTI_CONNECTOR
from kv_patches.runtime import mentions

HIDES_BLOCKS = mentions(f"{MULTI_CONNECTOR}.update_state_after_alloc", "new_empty") | mentions(
    "vllm_ascend.distributed.kv_transfer.ascend_multi_connector", "new_empty"
)
"""Up to vLLM 0.25, and in vllm-ascend's subclass, a child that does not load is given no blocks."""
