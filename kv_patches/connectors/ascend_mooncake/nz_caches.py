"""Stops a decode server whose MLA layers read their cache in the NZ format, if its loads would not be in it.

A prefill server cannot have `enable_kv_nz`. Only `MooncakeConnectorV1` and the hybrid connector convert what
they have read, and only for a model without Mamba state. Any other load gives wrong tokens, with no error.
"""

from typing import Any

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.runtime import Inner


def refuse(register: Inner[None], worker: Any) -> None:
    if releases.reads_nz(worker.vllm_config):
        raise ValueError(
            "kv-patches: with enable_kv_nz, this connector would load this model's KV in a format that "
            "attention misreads. Turn enable_kv_nz off, or, if the model has no Mamba state, use "
            "MooncakeConnectorV1."
        )
    register()


def refuse_with_state(register: Inner[None], worker: Any) -> None:
    return refuse(register, worker) if worker.kv_cache_config.has_mamba_layers else register()
