"""Under `MultiConnector`, one child's report ends another child's transfer.

The workers count a request's save reports against a number that they learn one step after the
request has finished. A child that reports in the step that was already in flight, reports twice, or
reports a save that it never asked for, has the blocks freed under its sibling. Load reports are not
counted at all, so a child with nothing to load can resume a request that its sibling still loads.

Rule: only the children that save or load a request can end that transfer, each once. The scheduler
tells the ranks who they are, in the step's metadata, and each rank filters its children's reports
before the engine counts them.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.multi.expected_reports import (
    Admitted,
    ExpectedReports,
    Finished,
    Update,
    from_plain,
    to_plain,
)
from kv_patches.engine.protocols import KVConnectorOutput, Request
from kv_patches.runtime import (
    VLLM,
    Hook,
    Intervention,
    Patch,
    Sign,
    defines,
    logger,
    members,
    own_class,
    state_of,
    wrap,
)
from kv_patches.transfer.load_failures import BY_REQUEST

BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector"
HELD_REPORTS = Intervention(
    "held_child_reports", "Reports of a MultiConnector's child that were too early, or not its own to make"
)
JUDGE_THEIR_OWN_REPORTS = {"MoRIIOConnector", "MooncakePushConnector"}
"""Their scheduler half keeps a save report that comes long before the finish, so it must see them all."""

_UPDATES = "kv_patches_updates"
_later_methods: set[str] = set()
"""The connector methods that came after 0.18, as far as this release has them."""

ChildReports = tuple[set[str] | None, set[str] | None]


class MultiMetadata(Protocol):
    extra_async_saves: dict[str, int] | None


class MultiConnector(Protocol):
    _connectors: Sequence[object]
    _vllm_config: Any
    role: object


class ChildTracker:
    """The scheduler's side: notes which children load and save each request, and tells the ranks."""

    def __init__(self, connector: MultiConnector) -> None:
        from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA

        self._children = range(len(connector._connectors))
        self._admitted: dict[str, tuple[Request, set[int]]] = {}
        self._finished: dict[str, set[int]] = {}
        self._expected = ExpectedReports(depth=0)
        self._reports_since_listing = 0
        for index, child in enumerate(connector._connectors):
            wrap(child, "update_state_after_alloc", partial(self._on_alloc, index))
            wrap(child, "request_finished", partial(self._on_finish, index))
            if isinstance(child, SupportsHMA):
                wrap(child, "request_finished_all_groups", partial(self._on_finish, index))
            if "register_finished_partial_tail" in _later_methods:
                wrap(child, "register_finished_partial_tail", partial(self._on_finish, index))
            if "update_state_after_alloc_for_range" in _later_methods:
                wrap(child, "update_state_after_alloc_for_range", partial(self._on_range, index))
        wrap(connector, "build_connector_meta", self._on_build)
        wrap(connector, "update_connector_output", self._on_output)

    def _on_alloc(
        self,
        child: int,
        inner: Callable[[Request, object, int], None],
        request: Request,
        blocks: object,
        num_external_tokens: int,
    ) -> None:
        _, loaders = self._admitted.setdefault(request.request_id, (request, set()))
        if num_external_tokens:
            loaders.add(child)
        return inner(request, blocks, num_external_tokens)

    def _on_range(self, child: int, inner: Callable[[Request], None], request: Request) -> None:
        """Notes one more child that loads the request. With `range_aware`, the engine waits for each."""
        self._admitted.setdefault(request.request_id, (request, set()))[1].add(child)
        return inner(request)

    def _on_finish(
        self, child: int, inner: Callable[[Request], tuple[bool, object] | bool], request: Request
    ) -> tuple[bool, object] | bool:
        answer = inner(request)
        savers = self._finished.setdefault(request.request_id, set())
        if answer[0] if isinstance(answer, tuple) else answer:
            savers.add(child)
        return answer

    def _on_output(
        self, inner: Callable[[KVConnectorOutput], None], connector_output: KVConnectorOutput
    ) -> None:
        inner(connector_output)
        if connector_output.finished_sending or connector_output.finished_recving:
            saved, loaded = (
                set(connector_output.finished_sending or ()),
                set(connector_output.finished_recving or ()),
            )
            self._expected.settle(saved, loaded)
            self._reports_since_listing += len(saved) + len(loaded)

    def _on_build(self, inner: Callable[[], MultiMetadata]) -> MultiMetadata:
        metadata = inner()
        for request_id, savers in self._finished.items():
            counts = metadata.extra_async_saves or {}
            # The engine leaves a child that saves only a partial tail out of its count.
            if len(savers) - 1 > counts.get(request_id, 0):
                metadata.extra_async_saves = {**counts, request_id: len(savers) - 1}
        has_updates = self._admitted or self._finished or self._reports_since_listing > len(self._expected)
        setattr(metadata, _UPDATES, list(map(to_plain, self._take_updates())) if has_updates else ())
        return metadata

    def _take_updates(self) -> list[Update]:
        updates: list[Update] = [Finished(name, frozenset(savers)) for name, savers in self._finished.items()]
        for name, (request, loaders) in self._admitted.items():
            if request.is_finished():
                updates.insert(0, Admitted(name, frozenset(loaders)))
            elif request.status.name == "WAITING_FOR_REMOTE_KVS":
                # A derived connector may start a load in a way of its own. Then any child can be the one.
                updates.append(Admitted(name, frozenset(loaders or self._children)))
            else:
                updates.append(Admitted(name, frozenset()))
        self._admitted.clear()
        self._finished.clear()
        self._expected.begin_step(updates)
        # The ranks are sent the list of all awaited requests once more transfers have ended since the
        # last list than it has entries. So the lists cost at most one entry for each transfer.
        if self._reports_since_listing > len(self._expected):
            self._reports_since_listing = 0
            updates.append(self._expected.still_awaited())
        return updates


class ReportFilter:
    """A rank's side."""

    def __init__(self, connector: MultiConnector) -> None:
        self._expected = ExpectedReports(
            depth=connector._vllm_config.parallel_config.pipeline_parallel_size + 1
        )
        self._bound: weakref.ref[MultiMetadata] | None = None
        """The last metadata that had updates. Under a scheduler that sends none, every report passes."""
        for index, child in enumerate(connector._connectors):
            if "get_transfer_results" in _later_methods:
                wrap(child, "get_transfer_results", partial(self._on_results, index))
            else:
                wrap(child, "get_finished", partial(self._on_finished, index))
        wrap(connector, "bind_connector_metadata", self._on_bind)

    def _on_bind(self, inner: Callable[[MultiMetadata], None], connector_metadata: MultiMetadata) -> None:
        updates = vars(connector_metadata).get(_UPDATES)
        if updates is not None and not (self._bound and self._bound() is connector_metadata):
            self._bound = weakref.ref(connector_metadata)
            self._expected.begin_step(map(from_plain, updates))
        inner(connector_metadata)

    def _on_finished(self, child: int, inner: Callable[[], ChildReports]) -> ChildReports:
        saved, loaded = inner()
        return self._filter(child, set(saved or ()), set(loaded or ()))

    def _on_results(self, child: int, inner: Callable[[], Any]) -> object:
        results = inner()
        saved, loaded = self._filter(child, set(results.finished_sending), set(results.finished_recving))
        failed = results.failed_recving - (results.finished_recving - loaded)
        return replace(results, finished_sending=saved, finished_recving=loaded, failed_recving=failed)

    def _filter(self, child: int, saved: set[str], loaded: set[str]) -> tuple[set[str], set[str]]:
        if self._bound is None:
            return saved, loaded
        saves, loads = self._expected.saves(child, saved), self._expected.loads(child, loaded)
        for request_id in (saved - saves) | (loaded - loads):
            HELD_REPORTS.record("held back child %d's report about request %r", child, request_id)
        return saves, loads


def _can_act(connector: MultiConnector) -> bool:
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


def _apply(module: ModuleType) -> None:
    def on_init(inner: Callable[[], None], connector: MultiConnector) -> None:
        inner()
        if _can_act(connector):
            is_scheduler = connector.role == module.KVConnectorRole.SCHEDULER
            state_of(connector, ChildTracker if is_scheduler else ReportFilter)

    wrap(own_class(module, "MultiConnector"), "__init__", on_init)


def _later_method(name: str, parameters: str, when: Sign) -> Hook:
    seam = f"{BASE}:KVConnectorBase_V1.{name}({parameters})"
    return Hook(MODULE, lambda module: _later_methods.add(name), (seam,), when)


PATCH = Patch(
    name="worker.multi-connector-transfers",
    symptom="Under MultiConnector, blocks are freed while a second connector still saves them",
    upstream=(
        "https://github.com/vllm-project/vllm/pull/18246",
        "https://github.com/vllm-project/vllm/issues/53049",
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    hooks=(
        Hook(
            MODULE,
            _apply,
            seams=(
                "KVConnectorRole.SCHEDULER",
                *members(
                    "MultiConnector",
                    "_connectors",
                    "_vllm_config",
                    "role",
                    "update_state_after_alloc(request, blocks, num_external_tokens)",
                    "request_finished(request, ...)",
                    "build_connector_meta(scheduler_output)",
                    "update_connector_output(connector_output)",
                    "bind_connector_metadata(connector_metadata)",
                    "get_finished(finished_req_ids)",
                ),
                "MultiKVConnectorMetadata.extra_async_saves",
                f"{BASE}:SupportsHMA.request_finished_all_groups(request, ...)",
                "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
            ),
        ),
        _later_method("get_transfer_results", "finished_req_ids", BY_REQUEST),
        *(
            _later_method(name, "request, ...", defines(f"{BASE}:KVConnectorBase_V1.{name}"))
            for name in ("register_finished_partial_tail", "update_state_after_alloc_for_range")
        ),
    ),
    connector="MultiConnector",
)
