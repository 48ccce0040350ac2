"""Counts the transfers that a connector cannot make. A request is counted by one rank."""

from kv_patches.runtime import Intervention

REFUSED = Intervention(
    "refused_layouts", "KV transfers refused because of their layout or their kv_transfer_params"
)
