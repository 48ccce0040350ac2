"""Puts the check in front of a connector's scheduler half.

The connector is only ever shown what stock shows it: a request without `kv_transfer_params`, or a hand-off
with no token to load. Fields are hidden for the length of a call, since under `MultiConnector` they may be
a sibling's.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from kv_patches.connectors.handoff import api_server, check, fields, fingerprint, prompts
from kv_patches.connectors.handoff.check import LISTED, SAMPLE, Action, Claims, Decision, Pairing, Terms
from kv_patches.connectors.handoff.fields import Params
from kv_patches.connectors.handoff.fingerprint import Prompt
from kv_patches.connectors.handoff.prompts import HandedRequest
from kv_patches.runtime import (
    VLLM,
    Hook,
    Intervention,
    Sign,
    logger,
    members,
    own_class,
    release,
    state_of,
    wrap,
)
from kv_patches.runtime.signs import ALWAYS
from kv_patches.scheduler.releases import expects

NEEDS = ("worker.block-ownership",)
"""Some workers report a release as a load. The stock scheduler dies at a report that it does not await."""
UNUSABLE = Intervention(
    "unusable_pulls", "Requests computed locally because they could not use their hand-off"
)
_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
SHARED_HOOKS = (
    *api_server.HOOKS,
    *prompts.HOOKS,
    expects(f"{_BASE}:KVConnectorBase_V1.on_new_request", where=release(VLLM, ">=0.22")),
)

Match = tuple[int | None, bool]
Finish = tuple[bool, Params | None]
Finisher = Callable[[HandedRequest, Sequence[Any]], Finish]


class GatedConnector(Protocol):
    connector_scheduler: Any


@dataclass
class _Admission:
    decision: Decision
    name: Hashable = None
    """Of the hand-off that it would load."""
    wanted: int = 0
    """How many tokens of it have been checked."""


class Gate:
    def __init__(self, connector: GatedConnector, terms: Terms) -> None:
        from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA
        from vllm.v1 import request

        self.terms, self.config = terms, connector.connector_scheduler.vllm_config
        self._claims = Claims[HandedRequest]()
        self._request_class, self._statuses = own_class(request, "Request"), request.RequestStatus
        wrap(connector, "get_num_new_matched_tokens", self._match)
        wrap(connector, "update_state_after_alloc", self._on_alloc)
        wrap(connector, "request_finished", self._on_finish)
        if isinstance(connector, SupportsHMA):
            wrap(connector, "request_finished_all_groups", self._on_finish)
        if hasattr(connector, "on_new_request"):
            wrap(connector, "on_new_request", self._on_new_request)

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        """Once for each request."""
        return check.on_arrival(self.terms, params, prompts.needs_of(request))

    def on_load(self, request: HandedRequest, wanted: int) -> None:
        """Its blocks have been allocated."""

    def finish(
        self, inner: Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> Finish:
        holds, answer = inner(request, blocks)
        if holds and answer and check.BLOCKS in answer:
            # A decode server that keeps its KV for the next turn has computed its answer too.
            length = request.num_prompt_tokens if hands_off else request.num_computed_tokens
            named = fingerprint.of_blocks(fields.block_tables(answer[check.BLOCKS]))
            answer[fingerprint.FIELD] = fingerprint.offered(self.prompt(request, length), length) | named
        return holds, answer

    def prompt(self, request: HandedRequest, length: int = 0) -> Prompt:
        return prompts.prompt_of(request, self._media_hashing, length)

    @functools.cached_property
    def _media_hashing(self) -> str:
        return prompts.media_hashing(self.config)

    def _params(self, request: HandedRequest) -> Params | None:
        """The engines' own tests of a connector give it other objects, which go past."""
        return request.kv_transfer_params if isinstance(request, self._request_class) else None

    def _admit(self, request: HandedRequest) -> _Admission:
        params = request.kv_transfer_params or {}
        decision = self.decide(request, params)
        admission = _Admission(decision)
        has_name = self.terms.pairing is not Pairing.BY_CALLBACK and not decision.is_final
        if has_name and decision.load is not Action.IGNORE:
            admission.name = check.name_of(self.terms, params)
            if params.get(SAMPLE):
                decision.load = Action.IGNORE
            elif not self._claims.take(admission.name, request):
                decision.load = Action.IGNORE
                decision.mistake = (
                    None if params.get(LISTED) else "another request has named the same hand-off"
                )
                if fingerprint.FIELD not in params:
                    self._doubt(self._claims.owner(admission.name), request)
        if decision.mistake or (check.asks_to_load(self.terms, params) and decision.load is not Action.LOAD):
            _note(request, decision.mistake)
        return admission

    def _doubt(self, owner: HandedRequest | None, other: HandedRequest) -> None:
        """Two prompts name one hand-off, and nothing says whose it is."""
        if owner is not None and owner.prompt_token_ids != other.prompt_token_ids:
            _release(
                owner, state_of(owner, self._admit).decision, "another prompt has named the same hand-off"
            )

    @contextlib.contextmanager
    def _screened(self, request: HandedRequest, params: Params) -> Iterator[_Admission]:
        admission = state_of(request, self._admit)
        names = admission.decision.hidden(self.terms.pairing)
        # In place, since a connector keeps notes of its own among them.
        hidden = {name: params.pop(name) for name in names or () if name in params}
        request.kv_transfer_params = None if names is None else params
        try:
            yield admission
        finally:
            params.update(hidden)
            request.kv_transfer_params = params

    def _on_new_request(self, inner: Callable[[HandedRequest], None], request: HandedRequest) -> None:
        if not (params := self._params(request)):
            return inner(request)
        with self._screened(request, params):
            return inner(request)

    def _match(
        self, inner: Callable[[HandedRequest, int], Match], request: HandedRequest, num_computed_tokens: int
    ) -> Match:
        if not (params := self._params(request)):
            return inner(request, num_computed_tokens)
        with self._screened(request, params) as admission:
            tokens, is_async = inner(request, num_computed_tokens)
        decision = admission.decision
        if decision.load is Action.LOAD and tokens and not admission.wanted:
            admission.wanted = num_computed_tokens + tokens
            prompt = functools.partial(self.prompt, request)
            if not decision.is_final and (
                reason := check.misfit(self.terms, params, admission.wanted, prompt)
            ):
                _release(request, decision, reason)
        if decision.load is Action.LOAD:
            return tokens, is_async
        return None if params.get(SAMPLE) and self._awaits_first_sample(admission) else 0, False

    def _awaits_first_sample(self, admission: _Admission) -> bool:
        """Its KV will be in the prefix cache, which spares this server the prompt."""
        first = self._claims.owner(admission.name)
        if first is None or not self.config.cache_config.enable_prefix_caching:
            return False
        is_loading = first.status is self._statuses.WAITING_FOR_REMOTE_KVS
        return bool(is_loading or state_of(first, self._admit).decision.load is Action.LOAD)

    def _on_alloc(self, inner: Callable[[HandedRequest], None], request: HandedRequest) -> None:
        if not (params := self._params(request)):
            return inner(request)
        with self._screened(request, params) as admission:
            inner(request)
        if admission.decision.load is Action.LOAD:
            # NIXL would offer the last turn again after a preemption, and then not load it.
            admission.decision.load = Action.RELEASE
            if admission.wanted:
                self.on_load(request, admission.wanted)
        return None

    def _on_finish(self, inner: Finisher, request: HandedRequest, block_ids: Sequence[Any]) -> Finish:
        if not (params := self._params(request)):
            return inner(request, block_ids)
        with self._screened(request, params) as admission:
            finish = self.finish(inner, request, block_ids, admission.decision.hands_off)
        if self._claims.owner(admission.name) is request:
            # A router may use a transfer_id again, but the rest of a list must not.
            self._claims.end(admission.name, self.terms.pairing is Pairing.BY_ANSWER or LISTED in params)
        return finish


def _release(request: HandedRequest, decision: Decision, mistake: str) -> None:
    if decision.load is Action.LOAD:
        decision.load = Action.RELEASE
        _note(request, mistake)


def _note(request: HandedRequest, mistake: str | None) -> None:
    UNUSABLE.record("request %r", request.request_id)
    if mistake:
        logger.warning("kv-patches: refused the hand-off of request %r: %s", request.request_id, mistake)


def _drop_other_types(inner: Callable[[], None], request: HandedRequest) -> None:
    """`vllm_xargs` can put text or a number there, which the scheduler of 0.35 reads too."""
    inner()
    if not isinstance(request.kv_transfer_params, dict):
        request.kv_transfer_params = None


@functools.cache
def _guard_requests() -> None:
    from vllm.v1 import request

    wrap(own_class(request, "Request"), "__init__", _drop_other_types)


def guard(connector: GatedConnector, install: Callable[[GatedConnector], object]) -> None:
    if connector.connector_scheduler is not None:
        install(connector)


def hook(
    module_name: str,
    class_name: str,
    install: Callable[[GatedConnector], object],
    seams: tuple[str, ...],
    when: Sign = ALWAYS,
) -> Hook:
    """`install` puts a `Gate` on each connector of that class that a scheduler builds."""

    def on_init(inner: Callable[[], None], connector: GatedConnector) -> None:
        inner()
        guard(connector, install)

    def apply(module: ModuleType) -> None:
        _guard_requests()
        wrap(own_class(module, class_name), "__init__", on_init)

    own = members(
        class_name,
        "__init__(...)",
        "connector_scheduler",
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        "update_state_after_alloc(request, ...)",
        "request_finished(request, block_ids)",
    )
    shared = (
        f"{_BASE}:SupportsHMA.request_finished_all_groups(request, block_ids)",
        "vllm.v1.request:Request.__init__(...)",
        "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
    )
    return Hook(module_name, apply, (*own, *shared, *prompts.SEAMS, *seams), when)
