"""Unit tests run on the installed engine with every patch on. KV_PATCHES=0 shows them fail on stock."""

import importlib.util
import os

from kv_patches.verify.harness import host

os.environ.setdefault("KV_PATCHES", "1")
if importlib.util.find_spec("vllm"):
    host.prepare()
