"""What the package wraps on `MultiConnector` and on its children, outside the children's own rules."""

from kv_patches.connectors.multi import count, transfers
from kv_patches.connectors.multi.protocols import MultiConnector
from kv_patches.connectors.multi.releases import HIDES_BLOCKS
from kv_patches.connectors.multi.siblings import Allocation, Sibling, merge_answers
from kv_patches.connectors.multi.transfers import ChildTracker, FilteredChild, ReportFilter, TrackedChild
from kv_patches.engine import addresses
from kv_patches.runtime import Row, Target, state_of
from kv_patches.transfer import releases
from kv_patches.transfer.checksum.adapter import worker_rows


def _in_scheduler(connector: MultiConnector) -> bool:
    return connector.role.name == "SCHEDULER" and state_of(connector, transfers.can_act)


def _in_worker(connector: MultiConnector) -> bool:
    return connector.role.name != "SCHEDULER" and state_of(connector, transfers.can_act)


MULTI, _ON = Target(addresses.MULTI_CONNECTOR), transfers.PATCH
_TRACKED = Target(
    addresses.CONNECTOR, inside=(MULTI, lambda each: each._connectors if _in_scheduler(each) else ())
)
_FILTERED = Target(
    addresses.CONNECTOR, inside=(MULTI, lambda each: each._connectors if _in_worker(each) else ())
)
_CHILD = Target(addresses.CONNECTOR, inside=(MULTI, lambda each: each._connectors))
_FINISH = "request_finished(request, ...)"
_USES = (
    *("_connectors", "_vllm_config", "role"),
    f"{addresses.CONNECTORS}.base:KVConnectorRole.SCHEDULER",
    f"{addresses.CONNECTORS}.multi_connector:MultiKVConnectorMetadata.extra_async_saves",
    f"{addresses.STATUS}.WAITING_FOR_REMOTE_KVS",
)

ROWS: tuple[Row, ...] = (
    MULTI.wrap("get_finished_count()", count.childrens_count, count.PATCH, uses=["_connectors"]),
    MULTI.used(_ON, uses=_USES),
    # In the scheduler.
    MULTI.each(releases.ON_ALLOC, Allocation.on_alloc, _ON, rule=Allocation, when=HIDES_BLOCKS),
    _CHILD.each(
        "get_num_new_matched_tokens(request, ...)", Sibling.match, _ON, rule=Sibling, when=HIDES_BLOCKS
    ),
    _CHILD.each(releases.ON_ALLOC, Sibling.on_alloc, _ON, rule=Sibling, when=HIDES_BLOCKS),
    _CHILD.each(_FINISH, merge_answers, _ON),
    _CHILD.each(releases.FINISH_GROUPS, merge_answers, _ON, only_if=releases.takes_groups),
    MULTI.each(
        "build_connector_meta(scheduler_output)",
        ChildTracker.tell_ranks,
        _ON,
        rule=ChildTracker,
        only_if=_in_scheduler,
    ),
    MULTI.each(
        "update_connector_output(connector_output)",
        ChildTracker.take_report,
        _ON,
        rule=ChildTracker,
        only_if=_in_scheduler,
    ),
    _TRACKED.each(releases.ON_ALLOC, TrackedChild.on_alloc, _ON, rule=TrackedChild),
    _TRACKED.each(
        "update_state_after_alloc_for_range(request, ...)",
        TrackedChild.on_range,
        _ON,
        rule=TrackedChild,
        when=releases.LOADS_RANGES,
    ),
    _TRACKED.each(_FINISH, TrackedChild.on_finish, _ON, rule=TrackedChild),
    _TRACKED.each(
        releases.FINISH_GROUPS, TrackedChild.on_finish, _ON, rule=TrackedChild, only_if=releases.takes_groups
    ),
    _TRACKED.each(
        "register_finished_partial_tail(request, ...)",
        TrackedChild.on_finish,
        _ON,
        rule=TrackedChild,
        when=releases.SAVES_TAILS,
    ),
    # In a worker.
    *worker_rows(MULTI),
    MULTI.each(
        "bind_connector_metadata(connector_metadata)",
        ReportFilter.begin_step,
        _ON,
        rule=ReportFilter,
        only_if=_in_worker,
    ),
    _FILTERED.each(
        "get_finished(finished_req_ids)",
        FilteredChild.get_finished,
        _ON,
        rule=FilteredChild,
        when=~releases.BY_REQUEST,
    ),
    _FILTERED.each(
        "get_transfer_results(finished_req_ids)",
        FilteredChild.get_results,
        _ON,
        rule=FilteredChild,
        when=releases.BY_REQUEST,
    ),
)
