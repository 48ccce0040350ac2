"""How each of LMCache's connectors leaves out a save that `transfer/stores/nan_saves.py` finds a NaN in."""

import sys
from typing import Any

from kv_patches.transfer.stores.nan_saves import HasNan


def of_the_server(connector: Any, has_nan: HasNan) -> None:
    """Each of its saves names whole blocks."""
    metadata = connector._connector_metadata
    metadata.requests = [
        job
        for job in metadata.requests
        if job.direction != "STORE" or not has_nan([job.op.block_ids], sys.maxsize)
    ]


def in_process(connector: Any, has_nan: HasNan) -> None:
    size = connector._vllm_config.cache_config.block_size
    for job in connector._connector_metadata.requests:
        tokens = len(job.token_ids)
        is_saved = job.save_spec and job.save_spec.skip_leading_tokens < tokens
        if is_saved and has_nan([(job.slot_mapping[::size] // size).tolist()], tokens):
            job.save_spec.skip_leading_tokens = tokens
