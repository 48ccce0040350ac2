"""The package's logger. As a child of vLLM's, it writes in the engine's format and at its level."""

import logging

logger = logging.getLogger("vllm.kv_patches")
