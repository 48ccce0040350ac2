"""Symptom: a client leaves during a load beside vllm-ascend's store, and its blocks are never freed.

Cause: the ranks report no load of a request that has finished. The connector also holds a finished request
for a save that it may never make, and remembers for ever each one that it has held.

Rule: every load is reported. No finished request is held, since each step waits for its own saves.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from kv_patches.connectors.ascend_store import releases
from kv_patches.engine.protocols import KVConnectorOutput, Request, SaveAnswer, SchedulerOutput
from kv_patches.runtime import ASCEND, Hook, Patch, members, own_class, state_of, wrap

_SCHEDULER = "KVPoolScheduler"


class _PoolScheduler(Protocol):
    _loading_req_ids: set[str]
    _delayed_free_req_ids: set[str]


class _PoolMetadata(Protocol):
    loading_req_ids: set[str]
    """The loads that the ranks may report."""


def _unreported(store: _PoolScheduler) -> set[str]:
    return set()


def _note_load(
    update: Callable[[Request, object, int], None],
    store: _PoolScheduler,
    request: Request,
    blocks: object,
    num_external_tokens: int,
) -> None:
    update(request, blocks, num_external_tokens)
    if num_external_tokens and request.request_id in store._loading_req_ids:
        state_of(store, _unreported).add(request.request_id)


def _await_every_load(
    build: Callable[[SchedulerOutput], _PoolMetadata],
    store: _PoolScheduler,
    scheduler_output: SchedulerOutput,
) -> _PoolMetadata:
    metadata = build(scheduler_output)
    metadata.loading_req_ids |= state_of(store, _unreported)
    return metadata


def _note_reports(
    update: Callable[[KVConnectorOutput], None], store: _PoolScheduler, connector_output: KVConnectorOutput
) -> None:
    state_of(store, _unreported).difference_update(connector_output.finished_recving or ())
    update(connector_output)


def _report_loads(module: ModuleType) -> None:
    store = own_class(module, _SCHEDULER)
    wrap(store, "update_state_after_alloc", _note_load)
    wrap(store, "build_connector_meta", _await_every_load)
    wrap(store, "update_connector_output", _note_reports)


def _finish(finish: Callable[[Request], SaveAnswer], store: _PoolScheduler, request: Request) -> SaveAnswer:
    _, params = finish(request)
    store._delayed_free_req_ids.discard(request.request_id)
    return False, params


def _hold_nothing(module: ModuleType) -> None:
    wrap(own_class(module, _SCHEDULER), "request_finished", _finish)
    wrap(own_class(module, _SCHEDULER), "request_finished_all_groups", _finish)


PATCH = Patch(
    name="worker.ascend-store-loads",
    symptom="With AscendStoreConnector, a request that is aborted during its load keeps its blocks for ever",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/16662",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.23,<0.35"),
    not_needed={"its store reports every load": ~releases.FILTERS_LOADS},
    hooks=(
        Hook(
            releases.SCHEDULER_MODULE,
            _report_loads,
            (
                *members(
                    _SCHEDULER,
                    "update_state_after_alloc(request, blocks, num_external_tokens)",
                    "build_connector_meta(scheduler_output)",
                    "update_connector_output(connector_output)",
                    "_loading_req_ids",
                ),
                "AscendConnectorMetadata.loading_req_ids",
            ),
        ),
        Hook(
            releases.SCHEDULER_MODULE,
            _hold_nothing,
            members(
                _SCHEDULER,
                "request_finished(request, ...)",
                "request_finished_all_groups(request, ...)",
                "_delayed_free_req_ids",
            ),
            releases.FILTERS_SAVES,
        ),
    ),
    connector=releases.NAME,
)
