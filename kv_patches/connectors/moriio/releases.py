"""How `MoRIIOConnector` differs between releases."""

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.runtime import VLLM, defines, mentions, release

MODULE = f"{CONNECTORS}.moriio.moriio_connector"
OFFERS_ONLY_HAND_OFFS = mentions(
    f"{MODULE}:MoRIIOConnectorScheduler.get_num_new_matched_tokens", "kv_transfer_params"
) & ~release(VLLM, "<0.33")
"""0.32 reads the parameters too, but only in write mode."""
READS_DP_RANK_0 = mentions(f"{MODULE}:MoRIIOConnectorWorker._read_blocks", "dp0_engine_id")
"""Up to 0.26."""
HAS_ONE_TABLE = ~defines(f"{MODULE}:MoRIIOConnector.request_finished_all_groups")
"""Up to 0.29, a hand-off is a flat list of block ids."""
LISTS_NEW_REQUESTS = mentions(f"{MODULE}:MoRIIOConnectorScheduler.build_connector_meta", "scheduled_new_reqs")
"""Up to 0.23."""
READS_AFTER_STATE_COPY = defines(f"{MODULE}:MoRIIOConnectorScheduler._mamba_state_precopy_crosses_block")
"""From 0.35 a read waits for the runner's copy of a recurrent state, and then fills both blocks."""
