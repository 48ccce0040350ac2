"""vLLM's own connectors for LMCache. Those that the `lmcache` package brings are its makers' to mend."""

from kv_patches.connectors.lmcache import multiprocess
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (multiprocess.PATCH,)
