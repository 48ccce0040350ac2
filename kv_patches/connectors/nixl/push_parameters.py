"""Checks a request of `NixlPushConnector`, for `worker.nixl-parameters`.

A router may send both legs at once, and then the decode leg says nothing of the KV. So a registration carries
the fingerprint of its prompt, and the prefill worker compares it (`push_legs`). Where the router passes the
prefill server's answer on, a request with another prompt's is computed locally.
"""

from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.nixl import parameters, releases
from kv_patches.connectors.nixl.protocols import NixlScheduler
from kv_patches.connectors.nixl.push_legs import PushedLeg
from kv_patches.connectors.nixl.unlike_dcp import TokenShares
from kv_patches.engine.added_fields import LISTED, PROMPT, REPEATS
from kv_patches.runtime import Inner, state_of
from kv_patches.transfer.handoff import fields, fingerprint, gate
from kv_patches.transfer.handoff.check import BLOCKS, SERIAL, Action, Decision, Pairing, Terms
from kv_patches.transfer.handoff.fields import Params
from kv_patches.transfer.handoff.prompts import HandedRequest


def _said(params: Params) -> int | None:
    """How many tokens the prefill server has answered that it has. For a list, that is only of one prompt."""
    return None if LISTED in params else params.get("remote_num_tokens")


class PushGate(gate.Gate):
    def __init__(self, connector: gate.GatedConnector) -> None:
        self._half: NixlScheduler = connector.connector_scheduler
        shared = {"transfer_id": fields.TEXT} if releases.pairs_by_transfer_id() else {}
        dcp = TokenShares(self._half.vllm_config.parallel_config, "dcp_size" in releases.load_fields())
        # Only heartbeats use the prefill leg's id, which a router that sends both legs at once cannot know.
        leg = fields.FieldType("text or null", lambda value: value is None or type(value) is str)
        peer = {**parameters.peer_fields(), "tp_size": fields.RANKS, "remote_request_id": leg}
        terms = Terms(
            Pairing.BY_TRANSFER_ID if shared else Pairing.BY_CALLBACK,
            self._half.vllm_config.kv_transfer_config.kv_role,
            loads=True,
            hands_off=True,
            load_fields={**peer, **shared},
            hand_off_fields=shared,
            hints=parameters.HINTS,
            layout=dcp.layout(),
        )
        super().__init__(connector, terms)

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        if self.terms.pairing is Pairing.BY_TRANSFER_ID:
            decision = super().decide(request, params)
        else:
            # Each prompt and each sample of a body has a request id of its own, and so a write of its own.
            decision = super().decide(
                request, {name: params[name] for name in params.keys() - {LISTED, REPEATS}}
            )
            decision.is_final = True
        is_hybrid = self.has_windows or len(self._half.blocks_per_sw) > 1
        if decision.hands_off and is_hybrid and request.max_tokens > 1:
            # What is written must be the prompt's KV, and later tokens would move a window on.
            request.max_tokens, request.sampling_params.min_tokens = 1, 0
        reason = self._misfit(request, params) if decision.load is Action.LOAD else None
        # The connector cannot release a prefill server's blocks. They return when their lease ends.
        if reason or decision.load is Action.RELEASE:
            decision.load, decision.mistake = Action.IGNORE, reason or decision.mistake
        return decision

    def _misfit(self, request: HandedRequest, params: Params) -> str | None:
        if reason := releases.unpushable(self._half, params["tp_size"]):
            return reason
        tokens, length = _said(params), request.num_prompt_tokens
        if not tokens:
            return None
        if offer := params.get(PROMPT):
            return fingerprint.mismatch(offer, self._needed(request, min(tokens, length)))
        drafts = self.config.speculative_config
        most = max(1 + (drafts.num_speculative_tokens if drafts else 0), releases.backoff(self._half, length))
        if not 0 <= length - tokens <= most:
            return f"the hand-off has {tokens} tokens, and this prompt needs {length}"
        return None

    def _needed(self, request: HandedRequest, wanted: int) -> fingerprint.Fingerprint:
        """The KV of the whole prompt will do too, if this server computes more of its end than the other."""
        prompt, lengths = self.prompt(request), sorted({wanted, request.num_prompt_tokens}, reverse=True)
        return {key: text for length in lengths for key, text in fingerprint.needed(prompt, length).items()}

    def match(self, inner: Inner[gate.Match], request: HandedRequest, num_computed_tokens: int) -> gate.Match:
        """Loads no more than the prefill server has said that it has, as a router may append a token."""
        tokens, is_async = super().match(inner, request, num_computed_tokens)
        if tokens and (said := _said(request.kv_transfer_params or {})):
            tokens = max(0, min(tokens, said - num_computed_tokens))
        return tokens, is_async and bool(tokens)

    def on_load(self, request: HandedRequest, wanted: int) -> None:
        if registration := self._half._push_pending_registrations.get(request.request_id):
            params = request.kv_transfer_params or {}
            registration[PROMPT] = self._needed(request, min(wanted, _said(params) or wanted))
            if serial := (params.get(PROMPT) or {}).get(SERIAL):
                registration[PROMPT][SERIAL] = serial

    def finish(
        self, inner: gate.Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> gate.Finish:
        if request.kv_transfer_params:
            request.kv_transfer_params.setdefault(
                BLOCKS, ()
            )  # 0.24 reads it if the request never had blocks.
        holds, answer = super().finish(inner, request, blocks, hands_off)
        state_of(request, PushedLeg).offer = (answer or {}).get(PROMPT, {})
        return holds, answer
