"""What the package wraps on the scheduler half of `MoRIIOConnector`."""

from kv_patches.connectors.moriio import loads, releases
from kv_patches.connectors.moriio.loads import PATCH, is_reader
from kv_patches.runtime import Target

HALF = Target(f"{releases.MODULE}:MoRIIOConnectorScheduler")
_MATCH = "get_num_new_matched_tokens(request, ...)"
_USES = (
    *("mode", "is_producer", "block_size", "vllm_config"),
    "vllm.config.parallel:ParallelConfig.decode_context_parallel_size",
)

ROWS = (
    # Outermost, since the two below refuse a hand-off by clearing its flag.
    HALF.each(_MATCH, loads.offer_only_hand_offs, PATCH, uses=_USES),
    HALF.each(_MATCH, loads.refuse_other_dp_ranks, PATCH, only_if=is_reader, when=releases.READS_DP_RANK_0),
    HALF.each(_MATCH, loads.refuse_short_hand_offs, PATCH, only_if=is_reader, when=releases.HAS_ONE_TABLE),
    HALF.each(
        "update_state_after_alloc(request, blocks, ...)",
        loads.pair_prompts_blocks,
        PATCH,
        only_if=is_reader,
        when=releases.HAS_ONE_TABLE,
    ),
    HALF.each(
        "build_connector_meta(scheduler_output)",
        loads.hide_plain_requests,
        PATCH,
        when=releases.LISTS_NEW_REQUESTS,
    ),
)
