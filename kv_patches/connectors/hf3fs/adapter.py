"""What the package wraps of `HF3FSKVConnector`."""

from kv_patches.connectors.hf3fs import transfers
from kv_patches.connectors.hf3fs.transfers import MODULE, NAME, PATCH, HF3FSTransfers, of_manager
from kv_patches.engine.addresses import OUTPUT
from kv_patches.runtime import Target, members, state_of
from kv_patches.transfer import saves, targets
from kv_patches.transfer.releases import lacks
from kv_patches.transfer.stores import nan_saves

CONNECTOR, MANAGER = Target(f"{MODULE}:{NAME}"), Target(f"{MODULE}:AsyncOperationManager")
_OF_STATES = (
    "_scheduling_states",
    *members(f"{MODULE}:RequestSchedulingState", "allocated_block_ids", "token_ids", "request"),
    *members(f"{OUTPUT}:CachedRequestData", "req_ids", "num_computed_tokens"),
)

ROWS = (
    *saves.allocation_rows(CONNECTOR, PATCH),
    targets.in_scheduler(CONNECTOR).each(
        "build_connector_meta(scheduler_output)", transfers.resume, PATCH, uses=_OF_STATES
    ),
    *saves.worker_rows(CONNECTOR, lambda each: state_of(each, HF3FSTransfers).holds, PATCH),
    CONNECTOR.each(
        "get_block_ids_with_load_errors()", HF3FSTransfers.add_failed_blocks, PATCH, rule=HF3FSTransfers
    ),
    nan_saves.row(CONNECTOR, transfers.leave_out_nans, when=~lacks(NAME)),
    MANAGER.used(PATCH, uses=["_connector"]),
    MANAGER.each(
        "submit_save_operation(request_id, block_ids, ...)", HF3FSTransfers.save, PATCH, rule=of_manager
    ),
    MANAGER.each(
        "submit_load_operation(request_id, block_ids, ...)", HF3FSTransfers.load, PATCH, rule=of_manager
    ),
)
