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
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from kv_patches.connectors.multi.duties import Admitted, Duties, Finished, News
from kv_patches.runtime import VLLM, Hook, Intervention, Patch, own_class, wrap

HELD_REPORTS = Intervention(
    "held_child_reports", "Reports of a MultiConnector's child that were too early, or not its own to make"
)

_NEWS = "kv_patches_news"
_ASKS_TO_SAVE = ("request_finished", "request_finished_all_groups", "register_finished_partial_tail")


def _wrap_children(connector: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Within `connector.method`, each child's method of that name calls `wrapper(index, inner, *args)`."""

    def around(inner: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as shadows:
            for index, child in enumerate(connector._connectors):
                if hasattr(child, method):
                    shadows.enter_context(wrap(child, method, partial(wrapper, index)))
            return inner(*args, **kwargs)

    wrap(connector, method, around)


class Announcer:
    """The scheduler's side."""

    def __init__(self, connector: Any) -> None:
        self._children = range(len(connector._connectors))
        self._admitted: dict[str, tuple[Any, set[int]]] = {}
        self._finished: dict[str, set[int]] = {}
        self._duties = Duties(depth=0)
        self._reports_since_roll = 0
        _wrap_children(connector, "update_state_after_alloc", self._on_alloc)
        for method in _ASKS_TO_SAVE:
            if hasattr(connector, method):
                _wrap_children(connector, method, self._on_finish)
        wrap(connector, "build_connector_meta", self._on_build)
        wrap(connector, "update_connector_output", self._on_output)

    def _on_alloc(self, child: int, update: Any, request: Any, blocks: Any, num_external_tokens: int) -> Any:
        _, loaders = self._admitted.setdefault(request.request_id, (request, set()))
        if num_external_tokens:
            loaders.add(child)
        return update(request, blocks, num_external_tokens)

    def _on_finish(self, child: int, ask: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        answer = ask(request, *args, **kwargs)
        savers = self._finished.setdefault(request.request_id, set())
        if answer[0] if isinstance(answer, tuple) else answer:
            savers.add(child)
        return answer

    def _on_output(self, update: Any, connector_output: Any) -> None:
        update(connector_output)
        saved, loaded = connector_output.finished_sending or (), connector_output.finished_recving or ()
        if saved or loaded:
            self._duties.settle(saved, loaded)
            self._reports_since_roll += len(saved) + len(loaded)

    def _on_build(self, build: Any, scheduler_output: Any) -> Any:
        metadata = build(scheduler_output)
        for request_id, savers in self._finished.items():
            counts = metadata.extra_async_saves or {}
            # The engine leaves a child that saves only a partial tail out of its count.
            if len(savers) - 1 > counts.get(request_id, 0):
                metadata.extra_async_saves = {**counts, request_id: len(savers) - 1}
        has_news = self._admitted or self._finished or self._reports_since_roll > len(self._duties)
        setattr(metadata, _NEWS, self._take_news() if has_news else ())
        return metadata

    def _take_news(self) -> list[News]:
        from vllm.v1.request import RequestStatus

        news: list[News] = [Finished(name, frozenset(savers)) for name, savers in self._finished.items()]
        for name, (request, loaders) in self._admitted.items():
            if request.is_finished():
                news.insert(0, Admitted(name, frozenset(loaders)))
            elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                # A derived connector may start a load in a way of its own. Then any child can be the one.
                news.append(Admitted(name, frozenset(loaders or self._children)))
            else:
                news.append(Admitted(name, frozenset()))
        self._admitted.clear()
        self._finished.clear()
        self._duties.begin_step(news)
        # A roll is sent this rarely so that it costs a constant for each report.
        if self._reports_since_roll > len(self._duties):
            self._reports_since_roll = 0
            news.append(self._duties.roll())
        return news


class ReportFilter:
    """A rank's side."""

    def __init__(self, connector: Any) -> None:
        self._duties = Duties(depth=connector._vllm_config.parallel_config.pipeline_parallel_size + 1)
        self._bound: weakref.ref[Any] | None = None
        """The last metadata that had news. Until there is one, every report passes."""
        # Newer releases ask the children through a method that can also name failed loads.
        if hasattr(connector, "get_transfer_results"):
            _wrap_children(connector, "get_transfer_results", self._on_results)
        else:
            _wrap_children(connector, "get_finished", self._on_finished)
        wrap(connector, "bind_connector_metadata", self._on_bind)

    def _on_bind(self, bind: Any, connector_metadata: Any) -> None:
        news = vars(connector_metadata).get(_NEWS)
        if news is not None and not (self._bound and self._bound() is connector_metadata):
            self._bound = weakref.ref(connector_metadata)
            self._duties.begin_step(news)
        bind(connector_metadata)

    def _on_finished(self, child: int, ask: Any, *args: Any, **kwargs: Any) -> Any:
        saved, loaded = ask(*args, **kwargs)
        return self._filter(child, set(saved or ()), set(loaded or ()))

    def _on_results(self, child: int, ask: Any, *args: Any, **kwargs: Any) -> Any:
        results = ask(*args, **kwargs)
        saved, loaded = self._filter(child, set(results.finished_sending), set(results.finished_recving))
        failed = results.failed_recving - (results.finished_recving - loaded)
        return replace(results, finished_sending=saved, finished_recving=loaded, failed_recving=failed)

    def _filter(self, child: int, saved: set[str], loaded: set[str]) -> tuple[set[str], set[str]]:
        if self._bound is None:
            return saved, loaded
        saves, loads = self._duties.saves(child, saved), self._duties.loads(child, loaded)
        for request_id in (saved - saves) | (loaded - loads):
            HELD_REPORTS.record("held back child %d's report about request %r", child, request_id)
        return saves, loads


def _apply(module: ModuleType) -> None:
    def on_init(wrapped: Callable[..., None], connector: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        if len(connector._connectors) > 1:
            side = Announcer if connector.role == module.KVConnectorRole.SCHEDULER else ReportFilter
            side(connector)

    wrapt.wrap_function_wrapper(own_class(module, "MultiConnector"), "__init__", on_init)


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
            "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector",
            _apply,
            seams=(
                "KVConnectorRole.SCHEDULER",
                "MultiConnector._connectors",
                "MultiConnector._vllm_config",
                "MultiConnector.role",
                "MultiConnector.update_state_after_alloc(request, blocks, num_external_tokens)",
                "MultiConnector.request_finished(request, ...)",
                "MultiConnector.build_connector_meta(scheduler_output)",
                "MultiConnector.update_connector_output(connector_output)",
                "MultiConnector.bind_connector_metadata(connector_metadata)",
                "MultiConnector.get_finished(finished_req_ids)",
                "MultiKVConnectorMetadata.extra_async_saves",
            ),
        ),
    ),
)
