"""Symptom: a client leaves during a load beside vllm-ascend's store, and its blocks are never freed.

Cause: the ranks report no load of a request that has finished. The connector also holds a finished request
for a save that it may never make, and remembers for ever each one that it has held.

Rule: every load is reported. No finished request is held, since each step waits for its own saves.
"""

from typing import Any

from kv_patches.connectors.ascend_store import releases
from kv_patches.engine.protocols import KVConnectorOutput, Request, SaveAnswer, SchedulerOutput
from kv_patches.runtime import ASCEND, Inner, Patch


class UnreportedLoads:
    def __init__(self, store: Any, scheduler: object) -> None:
        self._store = store
        self._loads: set[str] = set()

    def admit(self, admit: Inner[None], request: Request, blocks: object, num_external_tokens: int) -> None:
        admit(request, blocks, num_external_tokens)
        if num_external_tokens and request.request_id in self._store._loading_req_ids:
            self._loads.add(request.request_id)

    def build(self, build: Inner[Any], scheduler_output: SchedulerOutput) -> object:
        metadata = build(scheduler_output)
        metadata.loading_req_ids |= self._loads  # The ranks report only these.
        return metadata

    def take_reports(self, update: Inner[None], connector_output: KVConnectorOutput) -> None:
        self._loads.difference_update(connector_output.finished_recving or ())
        update(connector_output)


def hold_nothing(finish: Inner[SaveAnswer], store: Any, request: Request) -> SaveAnswer:
    _, params = finish(request)
    store._delayed_free_req_ids.discard(request.request_id)
    return False, params


PATCH = Patch(
    name="worker.ascend-store-loads",
    symptom="With AscendStoreConnector, a request that is aborted during its load keeps its blocks for ever",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/16662",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.23,<0.35"),
    not_needed={"its store reports every load": ~releases.FILTERS_LOADS},
    connector=releases.NAME,
)
