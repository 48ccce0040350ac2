"""Puts the check in front of a connector's scheduler half. A connector's gate may derive from `Gate`.

The connector is only ever shown what stock shows it: a request without `kv_transfer_params`, or a hand-off
with no token to load. Fields are hidden for the length of a call, since under `MultiConnector` they may be
a sibling's.
"""

import contextlib
import functools
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from kv_patches.engine.children import leaf_connectors
from kv_patches.engine.protocols import Request, Scheduler
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.scheduler.releases import window_groups
from kv_patches.transfer import load_failures, releases
from kv_patches.transfer.handoff import block_copies, check, fields, fingerprint, layouts, prompts
from kv_patches.transfer.handoff.admissions import Admission, Admissions, note_unusable
from kv_patches.transfer.handoff.check import LOAD, Action, Decision, Pairing, Terms
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.samples import Sharing

NEEDS = ("worker.block-ownership", *load_failures.NEEDS, "worker.stand-in-media", "worker.ascend-decode-only")
"""Some workers report a release as a load, and the stock scheduler dies at a report that it does not await.
A copy that cannot be made is a failed load. A request that is refused may be one that cannot be computed."""

Match = tuple[int | None, bool]
Finish = tuple[bool, Params | None]
Finisher = Inner[Finish]


class GatedConnector(Protocol):
    connector_scheduler: Any


class Gate:
    def __init__(self, connector: GatedConnector, terms: Terms) -> None:
        self.terms, self.config = terms, connector.connector_scheduler.vllm_config
        self.admissions = Admissions(terms, self.decide, self.prompt)
        self.has_windows = False
        """Whether a request's later tokens move a window or change a recurrent state."""
        self.groups: Sequence[Any] = ()
        """The manager of each cache group. Its `block_size` counts the tokens of all DCP ranks."""
        self._cache = state_of(connector, block_copies.cache_config)
        state_of(connector, _gates).append(self)

    def decide(self, request: Request, params: Params) -> Decision:
        """Decides whether the request may load and hand off. It is called once for each request."""
        decision = check.on_arrival(self.terms, params, prompts.must_be_computed(request))
        is_pulled_unseen = decision.hands_off and self.terms.pairing is Pairing.BY_TRANSFER_ID
        if is_pulled_unseen and self.has_windows and request.max_tokens > 1:
            # The decode server pulls whatever this request ends with, so that must be the prompt's KV.
            end_after_one_token(request)
        return decision

    def awaits_peer(self, params: Params, wanted: int) -> bool:
        """Whether the check of the hand-off's size is still waiting for the prefill server's answer."""
        return False

    def may_be_read_again(self, request: Request, params: Params) -> bool:
        """Whether another request may load the hand-off that this one, which has ended, was loading."""
        return False

    def on_load(self, request: Request, wanted: int) -> None:
        """Is called when the blocks for the request's load have been allocated."""

    def finish(self, inner: Finisher, request: Request, blocks: Sequence[Any], hands_off: bool) -> Finish:
        """Tells the connector of the request's end, and adds the fingerprint to its hand-off."""
        holds, answer = inner(request, blocks)
        if holds and answer and check.BLOCKS in answer:
            # A decode server that keeps its KV for the next turn has computed its answer too. Windows and
            # states are those of the last token that was computed, and are of no use for an earlier one.
            length = request.num_prompt_tokens if hands_off else request.num_computed_tokens
            length = max(length, request.num_computed_tokens) if self.has_windows else length
            named = fingerprint.of_blocks(fields.block_tables(answer[check.BLOCKS]))
            named[check.SERIAL] = uuid.uuid4().hex
            answer[fingerprint.FIELD] = fingerprint.offered(self.prompt(request, length), length) | named
        return holds, answer

    def prompt(self, request: Request, length: int = 0) -> fingerprint.Prompt:
        return prompts.prompt_of(request, self._media_hashing, length)._replace(layout=self._layout)

    @functools.cached_property
    def _layout(self) -> dict[str, str]:
        return layouts.of_server(self.config, self._cache, self.terms.layout)

    @functools.cached_property
    def _media_hashing(self) -> str:
        return prompts.media_hashing(self.config)

    @contextlib.contextmanager
    def _screened(self, request: Request) -> Iterator[Admission]:
        admission, params = self.admissions.of(request), request.kv_transfer_params
        names = admission.decision.hidden(self.terms.pairing)
        # In place, since a connector keeps notes of its own among them.
        hidden = {name: params.pop(name) for name in names or () if name in params}
        request.kv_transfer_params = None if names is None else params
        try:
            yield admission
        finally:
            params.update(hidden)
            request.kv_transfer_params = params

    def on_new_request(self, inner: Inner[None], request: Request) -> None:
        with self._screened(request) if request.kv_transfer_params else contextlib.nullcontext():
            inner(request)

    def match(self, inner: Inner[Match], request: Request, num_computed_tokens: int) -> Match:
        if not (params := request.kv_transfer_params):
            return inner(request, num_computed_tokens)
        with self._screened(request) as admission:
            tokens, is_async = inner(request, num_computed_tokens)
        decision = admission.decision
        if admission.copy_of:
            offer = admission.copy_of.offer(request, num_computed_tokens)
            if offer[0]:
                params[LOAD] = False  # From 0.36 the scheduler would wait for the checksums of a transfer.
            return offer
        if decision.load is Action.LOAD and tokens and not admission.wanted:
            if self.awaits_peer(params, num_computed_tokens + tokens):
                return None, False
            admission.wanted = num_computed_tokens + tokens
            if not decision.is_final:
                self._check(request, params, admission)
        if decision.load is not Action.LOAD:
            return 0, False
        if tokens and admission.wanted < num_computed_tokens + tokens:
            tokens = max(0, admission.wanted - num_computed_tokens)
            is_async = is_async and tokens > 0
        return tokens, is_async

    def _check(self, request: Request, params: Params, admission: Admission) -> None:
        admission.wanted = check.loadable(self.terms, params, admission.wanted, request.num_prompt_tokens)
        if reason := check.misfit(self.terms, params, admission.wanted, lambda: self.prompt(request)):
            self.admissions.refuse(request, reason)

    def on_alloc(
        self, inner: Inner[None], request: Request, blocks: object, num_external_tokens: int
    ) -> None:
        if not request.kv_transfer_params:
            return inner(request, blocks, num_external_tokens)
        with self._screened(request) as admission:
            inner(request, blocks, 0 if admission.copy_of else num_external_tokens)
        sharing, is_loaded = self.admissions.sharing, admission.decision.load is Action.LOAD
        if sharing and admission.copy_of:
            if admission.copy_of.is_over or admission.copy_of.tokens == 0:
                note_unusable(request, None)
            sharing.on_alloc(admission.copy_of, request, num_external_tokens > 0)
            admission.copy_of = None
        elif sharing and admission.shared and admission.shared.tokens is None:
            admission.shared.tokens = admission.wanted if is_loaded and num_external_tokens else 0
            sharing.watch(request)
        if is_loaded:
            # A connector would offer the last turn again after a preemption, and then not load it.
            admission.decision.load = Action.RELEASE
            if admission.wanted:
                self.on_load(request, admission.wanted)
        return None

    def on_finish(self, inner: Finisher, request: Request, block_ids: Sequence[Any]) -> Finish:
        if not (params := request.kv_transfer_params):
            return inner(request, block_ids)
        with self._screened(request) as admission:
            finish = self.finish(inner, request, block_ids, admission.decision.hands_off)
        self.admissions.end(request, self.may_be_read_again(request, params))
        return finish


def end_after_one_token(request: Request) -> None:
    request.max_tokens = request.sampling_params.max_tokens = 1
    request.sampling_params.min_tokens = 0


def is_gated(connector: GatedConnector) -> bool:
    """Whether this is the connector that a scheduler has built. It is `only_if` in each row of a gate."""
    return connector.connector_scheduler is not None


def _gates(connector: object) -> list[Gate]:
    """For `state_of`: the connector's gate, if it has one."""
    return []


def gates_of(scheduler: Scheduler) -> dict[Gate, object]:
    """The scheduler's gates, each with its connector."""
    return {gate: each for each in leaf_connectors(scheduler.connector) for gate in state_of(each, _gates)}


def note_groups(scheduler: Scheduler) -> None:
    for gate in gates_of(scheduler):
        gate.has_windows = bool(window_groups(scheduler))
        gate.groups = scheduler.kv_cache_manager.coordinator.single_type_managers


def drop_other_types(request: Request) -> None:
    """Drops `kv_transfer_params` that are no dict, as `vllm_xargs` can send. The scheduler reads them too."""
    if not isinstance(request.kv_transfer_params, dict):
        request.kv_transfer_params = None


def admit(inner: Inner[None], scheduler: Scheduler, request: Request) -> None:
    """Checks a request on arrival. Before 0.22 a connector hears of it only when it is scheduled."""
    inner(request)
    for gate in state_of(scheduler, gates_of) if request.kv_transfer_params else ():
        gate.admissions.of(request)


def sharing_of(scheduler: Scheduler) -> Sharing | None:
    """Has the scheduler's gates share their loads. The workers' copies do not reach a pool on the host."""
    if not (gates := gates_of(scheduler)) or releases.has_host_pool(scheduler):
        return None
    sharing = Sharing(scheduler, next(iter(gates.values())))
    for gate in gates:
        gate.admissions.sharing = sharing
    return sharing


def share_only_if_workers_copy(core: Any) -> None:
    if (gates := gates_of(core.scheduler)) and not block_copies.can_all_copy(core):
        logger.warning("kv-patches: a worker is not patched, so only the first of n samples will be loaded")
        for gate in gates:
            gate.admissions.sharing = None
