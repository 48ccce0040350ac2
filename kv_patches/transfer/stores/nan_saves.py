"""Keeps NaN out of the caches that save within a step. It belongs to `worker.nan-logits`.

Such a save starts before the scheduler hears of the logits. So where the engine counts NaNs, a worker looks
at each save's blocks first, and leaves the save out if they hold one.
"""

from collections.abc import Callable
from typing import Any

from kv_patches.engine.addresses import CONNECTOR
from kv_patches.ranks.nan_counts import VARIABLE, are_counted
from kv_patches.runtime import Inner, Row, Sign, Target, logger, members, state_of
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.nan_logits import PATCH
from kv_patches.transfer import saves
from kv_patches.transfer.checksum.releases import SEAMS
from kv_patches.transfer.stores import releases
from kv_patches.transfer.stores.protocols import Tables

HasNan = Callable[[Tables, int], bool]
"""Takes a save's blocks in each cache group, and the count of tokens that it saves from them."""


def _last_layers(connector: Any) -> Any:
    from kv_patches.transfer.stores.last_layers import LastLayers

    return LastLayers(connector._vllm_config, connector._kv_cache_config, {})


def row(
    connector: Target,
    leave_out: Callable[[Any, HasNan], None],
    seam: str = "wait_for_save()",
    when: Sign = ALWAYS,
) -> Row:
    """Calls `leave_out` with a worker's connector, before the method in which that starts a step's saves."""

    def check(start_saves: Inner[object], leaf: Any) -> object:
        def has_nan(tables: Tables, tokens: int) -> bool:
            try:
                found: bool = state_of(leaf, _last_layers).have_nan(tables, tokens)
            except Exception as error:
                logger.warning("kv-patches: a save could not be checked for NaN: %r", error)
                return False
            if found:
                saves.SKIPPED.record("the blocks of a save hold a NaN")
            return found

        if leaf._connector_metadata is not None:
            leave_out(leaf, has_nan)
        return start_saves()

    uses = (VARIABLE, *SEAMS, *members(CONNECTOR, "_vllm_config", "_kv_cache_config", "_connector_metadata"))
    return connector.each(seam, check, PATCH, only_if=are_counted, uses=uses, when=when)


def of_a_store(connector: Any, has_nan: HasNan) -> None:
    for job in connector._connector_metadata.requests:
        if job.can_save and has_nan(releases.tables_of(job), job.token_len_chunk):
            releases.save_nothing(job)
