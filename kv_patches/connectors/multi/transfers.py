"""Under `MultiConnector`, one child's report ends another child's transfer.

The workers count a request's save reports against a number that they learn one step after the
request has finished. A child that reports in the step that was already in flight, reports twice, or
reports a save that it never asked for, has the blocks freed under its sibling. Load reports are not
counted at all, so a child with nothing to load can resume a request that its sibling still loads.

Rule: only the children that save or load a request can end that transfer, each once. The scheduler
tells the ranks who they are, in the step's metadata, and each rank filters its children's reports
before the engine counts them. `siblings.py` has two more rules of this patch.
"""

import copy
import weakref

from kv_patches.connectors.multi import expected_reports
from kv_patches.connectors.multi.expected_reports import Admitted, ExpectedReports, Finished, Update
from kv_patches.connectors.multi.protocols import MultiConnector, MultiMetadata
from kv_patches.engine import added_fields
from kv_patches.engine.addresses import links
from kv_patches.engine.protocols import KVConnectorOutput, Request, SaveAnswer
from kv_patches.runtime import VLLM, Inner, Intervention, Patch, logger, state_of
from kv_patches.transfer.load_failures import TransferResults

HELD_REPORTS = Intervention(
    "held_child_reports", "Reports of a MultiConnector's child that were too early, or not its own to make"
)
JUDGE_THEIR_OWN_REPORTS = {"MoRIIOConnector", "MooncakePushConnector"}
"""Their scheduler half keeps a save report that comes long before the finish, so it must see them all."""

ChildReports = tuple[set[str] | None, set[str] | None]


class ChildTracker:
    """The scheduler's side: notes which children load and save each request, and tells the ranks."""

    def __init__(self, connector: MultiConnector) -> None:
        self._children = range(len(connector._connectors))
        self.admitted: dict[str, tuple[Request, set[int]]] = {}
        self.finished: dict[str, set[int]] = {}
        self._expected = ExpectedReports(depth=0)
        self._reports_since_listing = 0

    def take_report(self, inner: Inner[None], connector_output: KVConnectorOutput) -> None:
        inner(connector_output)
        saved, loaded = connector_output.finished_sending or (), connector_output.finished_recving or ()
        if saved or loaded:
            self._expected.settle(saved, loaded)
            self._reports_since_listing += len([*saved, *loaded])

    def tell_ranks(self, inner: Inner[MultiMetadata]) -> MultiMetadata:
        metadata = inner()
        for request_id, savers in self.finished.items():
            counts = metadata.extra_async_saves or {}
            # The engine leaves a child that saves only a partial tail out of its count.
            if len(savers) - 1 > counts.get(request_id, 0):
                metadata.extra_async_saves = {**counts, request_id: len(savers) - 1}
        has_updates = self.admitted or self.finished or self._reports_since_listing > len(self._expected)
        updates = list(map(expected_reports.to_plain, self._take_updates())) if has_updates else ()
        setattr(metadata, added_fields.UPDATES, updates)
        return metadata

    def _take_updates(self) -> list[Update]:
        updates: list[Update] = [Finished(name, frozenset(savers)) for name, savers in self.finished.items()]
        for name, (request, loaders) in self.admitted.items():
            if request.is_finished():
                updates.insert(0, Admitted(name, frozenset(loaders)))
            elif request.status.name == "WAITING_FOR_REMOTE_KVS":
                # A derived connector may start a load in a way of its own. Then any child can be the one.
                updates.append(Admitted(name, frozenset(loaders or self._children)))
            else:
                updates.append(Admitted(name, frozenset()))
        self.admitted.clear()
        self.finished.clear()
        self._expected.begin_step(updates)
        # The ranks are sent the list of all awaited requests once more transfers have ended since the
        # last list than it has entries. So the lists cost at most one entry for each transfer.
        if self._reports_since_listing > len(self._expected):
            self._reports_since_listing = 0
            updates.append(self._expected.still_awaited())
        return updates


class TrackedChild:
    def __init__(self, child: object, parent: MultiConnector) -> None:
        self._index, self._tracker = parent._connectors.index(child), state_of(parent, ChildTracker)

    def on_alloc(
        self, inner: Inner[None], request: Request, blocks: object, num_external_tokens: int
    ) -> None:
        _, loaders = self._tracker.admitted.setdefault(request.request_id, (request, set()))
        if num_external_tokens:
            loaders.add(self._index)
        inner(request, blocks, num_external_tokens)

    def on_range(self, inner: Inner[None], request: Request) -> None:
        """Notes one more child that loads the request. With `range_aware`, the engine waits for each."""
        self._tracker.admitted.setdefault(request.request_id, (request, set()))[1].add(self._index)
        inner(request)

    def on_finish(self, inner: Inner[SaveAnswer | bool], request: Request) -> SaveAnswer | bool:
        answer = inner(request)
        savers = self._tracker.finished.setdefault(request.request_id, set())
        if answer[0] if isinstance(answer, tuple) else answer:
            savers.add(self._index)
        return answer


class ReportFilter:
    """A rank's side."""

    def __init__(self, connector: MultiConnector) -> None:
        self._expected = ExpectedReports(
            depth=connector._vllm_config.parallel_config.pipeline_parallel_size + 1
        )
        self._bound: weakref.ref[MultiMetadata] | None = None
        """The last metadata that had updates. Under a scheduler that sends none, every report passes."""

    def begin_step(self, inner: Inner[None], connector_metadata: MultiMetadata) -> None:
        updates = vars(connector_metadata).get(added_fields.UPDATES)
        if updates is not None and not (self._bound and self._bound() is connector_metadata):
            self._bound = weakref.ref(connector_metadata)
            self._expected.begin_step(map(expected_reports.from_plain, updates))
        inner(connector_metadata)

    def passing(self, child: int, saved: set[str], loaded: set[str]) -> tuple[set[str], set[str]]:
        if self._bound is None:
            return saved, loaded
        saves, loads = self._expected.saves(child, saved), self._expected.loads(child, loaded)
        for request_id in (saved - saves) | (loaded - loads):
            HELD_REPORTS.record("held back child %d's report about request %r", child, request_id)
        return saves, loads


class FilteredChild:
    def __init__(self, child: object, parent: MultiConnector) -> None:
        self._index, self._filter = parent._connectors.index(child), state_of(parent, ReportFilter)

    def get_finished(self, inner: Inner[ChildReports]) -> ChildReports:
        saved, loaded = inner()
        return self._filter.passing(self._index, set(saved or ()), set(loaded or ()))

    def get_results(self, inner: Inner[TransferResults]) -> TransferResults:
        results = copy.copy(inner())
        saved, loaded = self._filter.passing(self._index, results.finished_sending, results.finished_recving)
        results.failed_recving = results.failed_recving - (results.finished_recving - loaded)
        results.finished_sending, results.finished_recving = saved, loaded
        return results


def can_act(connector: MultiConnector) -> bool:
    if len(connector._connectors) < 2:
        return False
    names = {cls.__name__ for child in connector._connectors for cls in type(child).__mro__}
    if found := names & JUDGE_THEIR_OWN_REPORTS:
        logger.warning(
            "kv-patches: worker.multi-connector-transfers stands aside, since %s judges its own reports. "
            "MultiConnector counts its children's reports as it does without the patch.",
            ", ".join(sorted(found)),
        )
    return not found


PATCH = Patch(
    name="worker.multi-connector-transfers",
    symptom="Under MultiConnector, blocks are freed while a second connector still saves them",
    upstream=(*links("pull", 18246, 46865), *links("issues", 53049)),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    messages=("Only one connector can produce KV transfer params", "Key clash in kv_transfer_params"),
    cause="Two children of MultiConnector answered one request with kv_transfer_params",
    connector="MultiConnector",
)
