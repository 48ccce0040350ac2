"""What the package wraps of the caches that have no patch of their own, and of every cache's keys."""

from kv_patches.connectors.lmcache.keys import PATCH as KEYS
from kv_patches.connectors.other_caches import keys, recurrent_states
from kv_patches.engine.targets import LEAF_CONNECTOR, SCHEDULER
from kv_patches.transfer import block_hashes, cache_keys

ROWS = (
    LEAF_CONNECTOR.each(
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        recurrent_states.SyncHits.match,
        recurrent_states.PATCH,
        rule=recurrent_states.sync_hits,
        uses=[SCHEDULER.seam("need_mamba_block_aligned_split")],
    ),
    *cache_keys.rows(keys.own_keys, KEYS),
    *block_hashes.rows(KEYS),
)
