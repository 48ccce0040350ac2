"""Fixes for KV-transfer faults in released builds of vLLM, vllm-ascend and vllm-omni.

vLLM swallows an error raised while it imports a plugin, but not one raised while it calls it.
So this module does nothing that can fail, and `register` does the rest.
"""

import os

VARIABLE = "KV_PATCHES"
_OFF = ("", "0", "false", "no", "off")


def setting() -> str | None:
    """The value of KV_PATCHES, or None when it turns the package off."""
    # An env file passes its quotes on as part of the value.
    value = os.environ.get(VARIABLE, "").strip().strip("\"'").strip()
    return None if value.strip(", ").lower() in _OFF else value


def register() -> None:
    """The plugin's entry point: apply the patches that KV_PATCHES selects."""
    value = setting()
    if value is None:
        return
    from kv_patches import listing
    from kv_patches.runtime.activation import activate
    from kv_patches.runtime.build import Build
    from kv_patches.runtime.selection import Catalogue

    activate(Catalogue(listing.load(Build.installed().versions)), value)
