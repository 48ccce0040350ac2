"""Symptom: a client leaves during a load beside vllm-ascend's store, and its blocks are never freed.

Cause: the ranks report no load of a request that has finished, and the connector asks to save a request
that it has never been given to save.

Rule: every load is reported, and only a request that has run is held for its save.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.runtime import ASCEND, Hook, Patch, defines, members, own_class, state_of, wrap
from kv_patches.scheduler.protocols import KVConnectorOutput, Request, SaveAnswer, SchedulerOutput

_ASCEND_STORE = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.pool_scheduler"


class _StoreScheduler(Protocol):
    _loading_req_ids: set[str]
    _delayed_free_req_ids: set[str]
    _request_trackers: dict[str, object]


class _StoreMetadata(Protocol):
    loading_req_ids: set[str]
    """The loads that the ranks may report."""


class _StoreLoads:
    """vllm-ascend's store never reports an aborted load, and asks for a save that it may never make."""

    def __init__(self, store: _StoreScheduler) -> None:
        self.unreported: set[str] = set()
        self.not_yet_run: set[str] = set()


def _note_load(
    update: Callable[[Request, object, int], None],
    store: _StoreScheduler,
    request: Request,
    blocks: object,
    num_external_tokens: int,
) -> None:
    update(request, blocks, num_external_tokens)
    loads = state_of(store, _StoreLoads)
    if num_external_tokens and request.request_id in store._loading_req_ids:
        loads.unreported.add(request.request_id)
        loads.not_yet_run.add(request.request_id)
    else:
        loads.not_yet_run.discard(request.request_id)


def _await_every_load(
    build: Callable[[SchedulerOutput], _StoreMetadata],
    store: _StoreScheduler,
    scheduler_output: SchedulerOutput,
) -> _StoreMetadata:
    metadata = build(scheduler_output)
    metadata.loading_req_ids |= state_of(store, _StoreLoads).unreported
    return metadata


def _note_reports(
    update: Callable[[KVConnectorOutput], None], store: _StoreScheduler, connector_output: KVConnectorOutput
) -> None:
    state_of(store, _StoreLoads).unreported.difference_update(connector_output.finished_recving or ())
    update(connector_output)


def _save_only_what_ran(
    finish: Callable[[Request], SaveAnswer], store: _StoreScheduler, request: Request
) -> SaveAnswer:
    request_id, not_yet_run = request.request_id, state_of(store, _StoreLoads).not_yet_run
    has_run = request_id in store._request_trackers and request_id not in not_yet_run
    not_yet_run.discard(request_id)
    saves, params = finish(request)
    if not has_run:
        store._delayed_free_req_ids.discard(request_id)
    return saves and has_run, params


def _mend_ascend_store(module: ModuleType) -> None:
    store = own_class(module, "KVPoolScheduler")
    wrap(store, "update_state_after_alloc", _note_load)
    wrap(store, "build_connector_meta", _await_every_load)
    wrap(store, "update_connector_output", _note_reports)
    wrap(store, "request_finished", _save_only_what_ran)
    wrap(store, "request_finished_all_groups", _save_only_what_ran)


_HOOK = Hook(
    _ASCEND_STORE,
    _mend_ascend_store,
    (
        *members(
            "KVPoolScheduler",
            "update_state_after_alloc(request, blocks, num_external_tokens)",
            "build_connector_meta(scheduler_output)",
            "update_connector_output(connector_output)",
            "request_finished(request, ...)",
            "request_finished_all_groups(request, ...)",
            "_loading_req_ids",
            "_delayed_free_req_ids",
            "_request_trackers",
        ),
        "AscendConnectorMetadata.loading_req_ids",
    ),
)

PATCH = Patch(
    name="worker.ascend-store-loads",
    symptom="With AscendStoreConnector, a request that is aborted during its load keeps its blocks for ever",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/16662",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested("<0.35"),
    not_needed={
        "its store reports every load": ~defines(f"{_ASCEND_STORE}:KVPoolScheduler._loading_req_ids")
    },
    hooks=(_HOOK,),
    connector="AscendStoreConnector",
)
