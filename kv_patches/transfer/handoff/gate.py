"""Puts the check in front of a connector's scheduler half.

The connector is only ever shown what stock shows it: a request without `kv_transfer_params`, or a hand-off
with no token to load. Fields are hidden for the length of a call, since under `MultiConnector` they may be
a sibling's.
"""

import contextlib
import functools
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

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
from kv_patches.scheduler import releases
from kv_patches.scheduler.releases import expects
from kv_patches.transfer import load_failures
from kv_patches.transfer.handoff import (
    api_server,
    block_copies,
    check,
    fields,
    fingerprint,
    placement,
    prompts,
    samples,
)
from kv_patches.transfer.handoff.check import (
    LISTED,
    LOAD,
    REPEATS,
    SAMPLE,
    Action,
    Claims,
    Decision,
    Pairing,
    Terms,
)
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.fingerprint import Prompt
from kv_patches.transfer.handoff.prompts import HandedRequest
from kv_patches.transfer.handoff.samples import SharedLoad, Sharing

NEEDS = ("worker.block-ownership", *load_failures.NEEDS, "worker.stand-in-media", "worker.ascend-decode-only")
"""Some workers report a release as a load, and the stock scheduler dies at a report that it does not await.
A copy that cannot be made is a failed load. A request that is refused may be one that cannot be computed."""
UNUSABLE = Intervention(
    "unusable_pulls", "Requests computed locally because they could not use their hand-off"
)
_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"

Match = tuple[int | None, bool]
Finish = tuple[bool, Params | None]
Finisher = Callable[[HandedRequest, Sequence[Any]], Finish]


class GatedConnector(Protocol):
    connector_scheduler: Any


@dataclass
class _Admission:
    decision: Decision
    name: Hashable = None
    """The key of the hand-off that it would load."""
    wanted: int = 0
    """How many tokens of it have been checked."""
    shared: SharedLoad | None = None
    """Its own load, if others can have a copy."""
    copy_of: SharedLoad | None = None
    """Another request's load, until this one has been given blocks."""
    is_clean_up: bool = False


def _gates(connector: object) -> list["Gate"]:
    """For `state_of`: the connector's gate, if it has one."""
    return []


class Gate:
    def __init__(self, connector: GatedConnector, terms: Terms) -> None:
        from vllm.v1 import request

        self.terms, self.config = terms, connector.connector_scheduler.vllm_config
        self._claims = Claims[HandedRequest]()
        self._request_class = own_class(request, "Request")
        self.sharing: Sharing | None = None
        state_of(connector, _gates).append(self)

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        """Decides whether the request may load and hand off. It is called once for each request."""
        return check.on_arrival(self.terms, params, prompts.needs_of(request))

    def on_arrival(self, request: HandedRequest) -> None:
        if self._params(request):
            state_of(request, self._admit)

    def awaits_peer(self, params: Params, wanted: int) -> bool:
        """Whether the check of the hand-off's size is still waiting for the prefill server's answer."""
        return False

    def may_be_read_again(self, request: HandedRequest, params: Params) -> bool:
        """Whether another request may load the hand-off that this one, which has ended, was loading."""
        return False

    def on_load(self, request: HandedRequest, wanted: int) -> None:
        """Is called when the blocks for the request's load have been allocated."""

    def finish(
        self, inner: Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> Finish:
        holds, answer = inner(request, blocks)
        if holds and answer and check.BLOCKS in answer:
            # A decode server that keeps its KV for the next turn has computed its answer too.
            length = request.num_prompt_tokens if hands_off else request.num_computed_tokens
            named = fingerprint.of_blocks(fields.block_tables(answer[check.BLOCKS]))
            named[check.SERIAL] = uuid.uuid4().hex
            answer[fingerprint.FIELD] = fingerprint.offered(self.prompt(request, length), length) | named
        return holds, answer

    def prompt(self, request: HandedRequest, length: int = 0) -> Prompt:
        return prompts.prompt_of(request, self._media_hashing, length)

    @functools.cached_property
    def _media_hashing(self) -> str:
        return prompts.media_hashing(self.config)

    def _params(self, request: HandedRequest) -> Params | None:
        """The request's parameters. None for the other objects that the engines' own tests pass."""
        return request.kv_transfer_params if isinstance(request, self._request_class) else None

    def _admit(self, request: HandedRequest) -> _Admission:
        params = request.kv_transfer_params or {}
        fields.drop_malformed(params, self.terms.hints)
        if getattr(request, "abort_immediately", False):
            return self._admit_clean_up(params)
        decision = self.decide(request, params)
        admission = _Admission(decision)
        if decision.load is not Action.IGNORE and not decision.is_final:
            self._claim(request, params, admission)
        is_computed = decision.load is not Action.LOAD and not admission.copy_of
        if decision.mistake or (is_computed and check.asks_to_load(self.terms, params)):
            _note(request, decision.mistake)
        return admission

    def _admit_clean_up(self, params: Params) -> _Admission:
        """Decides on the request by which the API server releases the hand-off of a body with no answer."""
        load = check.on_arrival(self.terms, params, check.Needs()).load
        admission = _Admission(Decision(), is_clean_up=True)
        if load is Action.IGNORE or self.terms.pairing is Pairing.BY_CALLBACK or params.get("do_virtual"):
            return admission
        admission.name = check.name_of(self.terms, params)
        # Another try of the same leg may have yet to read it, and then releases it itself.
        reader = self._claims.owner(admission.name)
        if reader is None or not _has_yet_to_read(reader, state_of(reader, self._admit)):
            admission.decision.load = Action.RELEASE
        return admission

    def _claim(self, request: HandedRequest, params: Params, admission: _Admission) -> None:
        """Gives a hand-off to the first request that names it. A later one gets a copy, or is computed."""
        decision = admission.decision
        if self.terms.pairing is not Pairing.BY_CALLBACK:
            admission.name = check.name_of(self.terms, params)
        elif SAMPLE in params:
            admission.name = request.request_id.partition("_")[2]  # The id of its body
        else:
            return
        name = admission.name
        # The last turn of a conversation is named only by the sample that hands off.
        if not (params.get(SAMPLE) and params.get(LOAD)) and self._claims.take(name, request):
            if self.sharing and decision.load is Action.LOAD and params.get(LOAD):
                admission.shared = SharedLoad(check.readers(params))
                if admission.shared.missing:
                    self.sharing.expect(request, admission.shared)
            return
        reader = self._claims.owner(name)
        if reader and self.sharing and (shared := state_of(reader, self._admit).shared):
            shared.missing -= shared.missing > 0 and check.readers(params) > 1
            # A connector may cut the prompt of a request that hands off, which the copy would not fit.
            may_copy = decision.load is Action.LOAD and not decision.hands_off
            if (
                may_copy
                and self._is_same_prompt(reader, request)
                and self.sharing.join(reader, shared, request)
            ):
                admission.copy_of = shared
        decision.load = Action.IGNORE
        if not (admission.copy_of or params.get(SAMPLE)):
            if not (params.get(LISTED) or params.get(REPEATS)):
                decision.mistake = "another request has named the same hand-off"
            if fingerprint.FIELD not in params:
                self._doubt(reader, request)

    def _is_same_prompt(self, one: HandedRequest, other: HandedRequest) -> bool:
        length = one.num_prompt_tokens
        if length != other.num_prompt_tokens:
            return False
        offer = fingerprint.offered(self.prompt(one), length)
        return not fingerprint.mismatch(offer, fingerprint.needed(self.prompt(other), length))

    def _doubt(self, owner: HandedRequest | None, other: HandedRequest) -> None:
        """Stops the owner's load if another prompt names its hand-off, since nothing says whose it is."""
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

    def on_new_request(self, inner: Callable[[HandedRequest], None], request: HandedRequest) -> None:
        if not (params := self._params(request)):
            return inner(request)
        with self._screened(request, params):
            return inner(request)

    def match(
        self, inner: Callable[[HandedRequest, int], Match], request: HandedRequest, num_computed_tokens: int
    ) -> Match:
        if not (params := self._params(request)):
            return inner(request, num_computed_tokens)
        with self._screened(request, params) as admission:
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

    def _check(self, request: HandedRequest, params: Params, admission: _Admission) -> None:
        admission.wanted = check.loadable(self.terms, params, admission.wanted, request.num_prompt_tokens)
        prompt = functools.partial(self.prompt, request)
        if reason := check.misfit(self.terms, params, admission.wanted, prompt):
            _release(request, admission.decision, reason)

    def on_alloc(
        self,
        inner: Callable[[HandedRequest, object, int], None],
        request: HandedRequest,
        blocks: object,
        num_external_tokens: int,
    ) -> None:
        if not (params := self._params(request)):
            return inner(request, blocks, num_external_tokens)
        with self._screened(request, params) as admission:
            inner(request, blocks, 0 if admission.copy_of else num_external_tokens)
        shared, is_loaded = admission.shared, admission.decision.load is Action.LOAD
        if admission.copy_of and self.sharing:
            if admission.copy_of.is_over or admission.copy_of.tokens == 0:
                _note(request, None)
            self.sharing.on_alloc(admission.copy_of, request, num_external_tokens > 0)
            admission.copy_of = None
        elif shared and shared.tokens is None:
            shared.tokens = admission.wanted if is_loaded and num_external_tokens else 0
        if is_loaded:
            # NIXL would offer the last turn again after a preemption, and then not load it.
            admission.decision.load = Action.RELEASE
            if admission.wanted:
                self.on_load(request, admission.wanted)
        return None

    def on_finish(self, inner: Finisher, request: HandedRequest, block_ids: Sequence[Any]) -> Finish:
        if not (params := self._params(request)):
            return inner(request, block_ids)
        with self._screened(request, params) as admission:
            finish = self.finish(inner, request, block_ids, admission.decision.hands_off)
        if admission.is_clean_up and admission.decision.load is Action.RELEASE:
            self._claims.take(admission.name, request)
        if self._claims.owner(admission.name) is request:
            # A connector clears the flag when it reads or releases. A router may use a transfer_id again.
            is_used_up = not (params.get(LOAD) or self.may_be_read_again(request, params))
            is_used_up &= self.terms.pairing is Pairing.BY_ANSWER
            self._claims.end(admission.name, is_used_up or LISTED in params or REPEATS in params)
        return finish


def _has_yet_to_read(request: HandedRequest, admission: _Admission) -> bool:
    return admission.decision.load is Action.LOAD or request.status.name == "WAITING_FOR_REMOTE_KVS"


def _release(request: HandedRequest, decision: Decision, mistake: str) -> None:
    if decision.load is Action.LOAD:
        decision.load = Action.RELEASE
        _note(request, mistake)


def _note(request: HandedRequest, mistake: str | None) -> None:
    UNUSABLE.record("request %r", request.request_id)
    if mistake:
        logger.warning("kv-patches: refused the hand-off of request %r: %s", request.request_id, mistake)


def _drop_other_types(inner: Callable[[], None], request: HandedRequest) -> None:
    """Drops `kv_transfer_params` that are no dict, as `vllm_xargs` can send. The scheduler reads them too."""
    inner()
    if not isinstance(request.kv_transfer_params, dict):
        request.kv_transfer_params = None


@functools.cache
def _guard_requests() -> None:
    from vllm.v1 import request

    wrap(own_class(request, "Request"), "__init__", _drop_other_types)


def _gates_of(scheduler: Any) -> dict[Gate, object]:
    leaves = releases.leaf_connectors(scheduler.connector)
    return {gate: connector for connector in leaves for gate in state_of(connector, _gates)}


def _on_scheduler(inner: Callable[[], None], scheduler: Any) -> None:
    inner()
    gates = _gates_of(scheduler)

    def add_request(inner: Callable[[HandedRequest], None], request: HandedRequest) -> None:
        """Checks a request on arrival. Before 0.22 a connector hears of it only when it is scheduled."""
        inner(request)
        for gate in gates:
            gate.on_arrival(request)

    # HiSparse keeps some blocks in a pool on the host, which the workers' copies do not reach.
    if gates and not getattr(scheduler.kv_cache_config, "hisparse_host_num_blocks", None):
        for gate, connector in gates.items():
            gate.sharing = Sharing(scheduler, connector)
        wrap(scheduler, "add_request", add_request)


def _on_core(inner: Callable[[], None], core: Any) -> None:
    inner()
    if (gates := _gates_of(core.scheduler)) and not block_copies.can_all_copy(core):
        logger.warning("kv-patches: a worker is not patched, so only the first of n samples will be loaded")
        for gate in gates:
            gate.sharing = None


@functools.cache
def _patch_core(module: ModuleType) -> None:
    wrap(own_class(module, "EngineCore"), "__init__", _on_core)


@functools.cache
def _patch_scheduler(module: ModuleType) -> None:
    wrap(own_class(module, "Scheduler"), "__init__", _on_scheduler)


SHARED_HOOKS = (
    *api_server.HOOKS,
    *prompts.HOOKS,
    *block_copies.HOOKS,
    placement.HOOK,
    Hook(
        releases.MODULE,
        _patch_scheduler,
        (
            *members("Scheduler", "__init__(...)", "add_request(request)", "connector", "kv_cache_config"),
            *releases.CHILDREN_SEAMS,
            *samples.SEAMS,
        ),
    ),
    Hook(
        "vllm.v1.engine.core",
        _patch_core,
        members("EngineCore", "__init__(...)", "model_executor", "scheduler", "vllm_config"),
    ),
    expects(f"{_BASE}:KVConnectorBase_V1.on_new_request", where=release(VLLM, ">=0.22")),
    expects(f"{releases.REQUEST}.abort_immediately", where=release(VLLM, ">=0.21")),
    expects("vllm.v1.kv_cache_interface:KVCacheConfig.hisparse_host_num_blocks", release(VLLM, ">=0.30")),
)


def guard(connector: GatedConnector, install: Callable[[GatedConnector], object]) -> None:
    if connector.connector_scheduler is not None:
        from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA

        install(connector)
        for gate in state_of(connector, _gates):
            wrap(connector, "get_num_new_matched_tokens", gate.match)
            wrap(connector, "update_state_after_alloc", gate.on_alloc)
            wrap(connector, "request_finished", gate.on_finish)
            if isinstance(connector, SupportsHMA):
                wrap(connector, "request_finished_all_groups", gate.on_finish)
            if hasattr(connector, "on_new_request"):
                wrap(connector, "on_new_request", gate.on_new_request)


def is_gated(connector: GatedConnector) -> bool:
    """Whether this is the connector that a scheduler has built. It is `only_if` in each row of a gate."""
    return connector.connector_scheduler is not None


def hook(
    module_name: str,
    class_name: str,
    install: Callable[[GatedConnector], object],
    seams: tuple[str, ...],
    when: Sign = ALWAYS,
) -> Hook:
    """`install` puts a `Gate` on each connector of that class that a scheduler builds."""

    def on_init(inner: Callable[..., None], connector: GatedConnector, *args: Any, **kwargs: Any) -> None:
        inner(*args, **kwargs)
        guard(connector, install)
        # Not every connector keeps its third argument.
        layout = args[2] if len(args) > 2 else kwargs.get("kv_cache_config")
        if connector.connector_scheduler is None and layout is not None:
            block_copies.BlockCopier(connector, layout)

    def apply(module: ModuleType) -> None:
        _guard_requests()
        wrap(own_class(module, class_name), "__init__", on_init)

    own = members(
        class_name,
        "__init__(vllm_config, role, kv_cache_config)",
        "connector_scheduler",
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        "update_state_after_alloc(request, blocks, num_external_tokens)",
        "request_finished(request, block_ids)",
    )
    shared = (
        f"{_BASE}:SupportsHMA.request_finished_all_groups(request, block_ids)",
        "vllm.v1.request:Request.__init__(...)",
        *block_copies.SEAMS,
    )
    return Hook(module_name, apply, (*own, *shared, *prompts.SEAMS, *seams), when)
