"""Gives a hand-off to the first request that names it. A later one gets a copy of that KV, or is computed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from kv_patches.engine.added_fields import LISTED, REPEATS, SAMPLE
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Intervention, logger, state_of
from kv_patches.transfer import releases
from kv_patches.transfer.handoff import check, fields, fingerprint
from kv_patches.transfer.handoff.check import LOAD, Action, Claims, Decision, Pairing, Terms
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.fingerprint import Prompt
from kv_patches.transfer.handoff.samples import LOADING, SharedLoad, Sharing

UNUSABLE = Intervention(
    "unusable_pulls", "Requests computed locally because they could not use their hand-off"
)


@dataclass
class Admission:
    """What one request may do with one connector."""

    decision: Decision
    name: Hashable = None
    """The key of the hand-off that it would load."""
    wanted: int = 0
    """How many tokens of it have been checked."""
    shared: SharedLoad | None = None
    """Its own load, if others can have a copy."""
    copy_of: SharedLoad | None = None
    """Another request's load, until this one has been given blocks."""


class Admissions:
    def __init__(
        self, terms: Terms, decide: Callable[[Request, Params], Decision], prompt: Callable[[Request], Prompt]
    ) -> None:
        self._terms, self._decide, self._prompt = terms, decide, prompt
        self._claims = Claims[Request]()
        self.sharing: Sharing | None = None

    def of(self, request: Request) -> Admission:
        return state_of(request, self._admit)

    def _admit(self, request: Request) -> Admission:
        params = request.kv_transfer_params or {}
        fields.drop_malformed(params, self._terms.hints)
        if releases.is_clean_up(request):
            return self._admit_clean_up(params)
        decision = self._decide(request, params)
        admission = Admission(decision)
        if decision.load is not Action.IGNORE and not decision.is_final:
            self._claim(request, params, admission)
        is_computed = decision.load is not Action.LOAD and not admission.copy_of
        if decision.mistake or (is_computed and check.asks_to_load(self._terms, params)):
            note_unusable(request, decision.mistake)
        return admission

    def _admit_clean_up(self, params: Params) -> Admission:
        terms, admission = self._terms, Admission(Decision())
        load = check.on_arrival(terms, params).load
        if load is Action.IGNORE or terms.pairing is Pairing.BY_CALLBACK or params.get("do_virtual"):
            return admission
        admission.name = check.name_of(terms, params)
        # Another try of the same leg may have yet to read it, and then releases it itself.
        reader = self._claims.owner(admission.name)
        if not (reader and (self.of(reader).decision.load is Action.LOAD or reader.status.name == LOADING)):
            admission.decision.load = Action.RELEASE
        return admission

    def _claim(self, request: Request, params: Params, admission: Admission) -> None:
        decision = admission.decision
        if self._terms.pairing is not Pairing.BY_CALLBACK:
            admission.name = check.name_of(self._terms, params)
        elif SAMPLE in params:
            admission.name = request.request_id.partition("_")[2]  # The id of its body
        else:
            return
        # The last turn of a conversation is named only by the sample that hands off.
        if not (params.get(SAMPLE) and params.get(LOAD)) and self._claims.take(admission.name, request):
            if self.sharing and decision.load is Action.LOAD and params.get(LOAD):
                admission.shared = SharedLoad(check.readers(params))
                if admission.shared.missing:
                    self.sharing.expect(request, admission.shared)
            return
        reader = self._claims.owner(admission.name)
        if reader and self.sharing and (shared := self.of(reader).shared):
            shared.missing -= shared.missing > 0 and check.readers(params) > 1
            # A connector may cut the prompt of a request that hands off, which the copy would not fit.
            may_copy = decision.load is Action.LOAD and not decision.hands_off
            if may_copy and self._is_same(reader, request) and self.sharing.join(reader, shared, request):
                admission.copy_of = shared
        decision.load = Action.IGNORE
        if admission.copy_of or params.get(SAMPLE):
            return
        if not (params.get(LISTED) or params.get(REPEATS)):
            decision.mistake = "another request has named the same hand-off"
        # Without a fingerprint, nothing says which of two prompts the KV is for.
        if reader and fingerprint.FIELD not in params and reader.prompt_token_ids != request.prompt_token_ids:
            self.refuse(reader, "another prompt has named the same hand-off")

    def _is_same(self, one: Request, other: Request) -> bool:
        length = one.num_prompt_tokens
        if length != other.num_prompt_tokens:
            return False
        offer = fingerprint.offered(self._prompt(one), length)
        return not fingerprint.mismatch(offer, fingerprint.needed(self._prompt(other), length))

    def refuse(self, request: Request, mistake: str) -> None:
        """Has the request release its hand-off in place of loading it, unless the load has begun."""
        if (decision := self.of(request).decision).load is Action.LOAD:
            decision.load = Action.RELEASE
            note_unusable(request, mistake)

    def end(self, request: Request, may_be_read_again: bool) -> None:
        """Is called when the connector has heard of the request's end."""
        admission, params = self.of(request), request.kv_transfer_params
        if releases.is_clean_up(request) and admission.decision.load is Action.RELEASE:
            self._claims.take(admission.name, request)
        if self._claims.owner(admission.name) is request:
            # A connector clears the flag when it reads or releases. A router may use a transfer_id again.
            is_used_up = (
                not (params.get(LOAD) or may_be_read_again) and self._terms.pairing is Pairing.BY_ANSWER
            )
            self._claims.end(admission.name, is_used_up or LISTED in params or REPEATS in params)


def note_unusable(request: Request, mistake: str | None) -> None:
    UNUSABLE.record("request %r", request.request_id)
    if mistake:
        logger.warning("kv-patches: refused the hand-off of request %r: %s", request.request_id, mistake)
