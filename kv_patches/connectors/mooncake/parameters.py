"""Checks a hand-off before vLLM's `MooncakeConnector` acts on it.

Symptom: a list of prompts is answered from another prompt's KV, and leaks the prefill server's blocks, as
`n` above 1 does. A request hangs if its parameters are incomplete, or its first token stops it. One that is
meant for the other server, or asks for `prompt_logprobs`, kills a server.

Cause: the connector promises the load before it looks at the parameters, and asserts its role. The prefill
server keeps one request for each `transfer_id`, and only if it has ended at its length.

Rules: those of `handoff/check.py`, and for the prefill server:
1. A `transfer_id` is its first request's until that one's blocks are free.
2. The decode server pulls whatever happens, so a request that stops is handed off too.
3. Only the prompt's blocks are handed off, since the worker sends the last of those that it is given. Before
   0.25, and under DCP before 0.36, a request also ends with blocks for draft tokens.
4. The router passes no answer on, so the fingerprints meet in the worker: see `pulled_prompts.py`.
5. Before 0.25 the connector would load a Mamba state that already has the last token, so nothing is loaded.
"""

from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.mooncake import releases
from kv_patches.engine.added_fields import LISTED, PROMPT
from kv_patches.engine.protocols import KVConnectorOutput
from kv_patches.runtime import VLLM, Inner, Message, Patch, state_of
from kv_patches.transfer import releases as transfer_releases
from kv_patches.transfer.handoff import block_copies, check, fields, fingerprint, gate
from kv_patches.transfer.handoff.check import Claims, Decision, Pairing, Terms
from kv_patches.transfer.handoff.fields import TEXT, FieldType, Params
from kv_patches.transfer.handoff.fingerprint import Fingerprint
from kv_patches.transfer.handoff.prompts import HandedRequest

PULL_FIELDS = {
    "transfer_id": TEXT,
    "remote_engine_id": FieldType("text", lambda value: isinstance(value, str)),
    # A bare port number harms no other request, so it is left to fail as a pull.
    "remote_bootstrap_addr": FieldType("text", lambda value: isinstance(value, str | int)),
}


class MooncakeGate(gate.Gate):
    def __init__(self, connector: gate.GatedConnector) -> None:
        half = self._half = connector.connector_scheduler
        cache, role = (
            state_of(connector, block_copies.cache_config),
            half.vllm_config.kv_transfer_config.kv_role,
        )
        self._block_sizes = transfer_releases.block_sizes(cache)
        loses_states = bool(transfer_releases.cache_types(cache)[1]) and not releases.takes_states(half)
        terms = Terms(
            Pairing.BY_TRANSFER_ID,
            "model with Mamba layers before vLLM 0.25" if loses_states else role,
            loads=not (half.is_kv_producer or loses_states),
            hands_off=not (half.is_kv_consumer or loses_states),
            load_fields=PULL_FIELDS,
            hand_off_fields={"transfer_id": TEXT},
            loads_and_hands_off=True,
            layout={"--block-size": ",".join(map(str, sorted(set(self._block_sizes.values()))))},
        )
        super().__init__(connector, terms)
        self._senders = Claims[HandedRequest]()
        self._held: dict[str, Params] = {}
        self._for_workers: dict[str, Fingerprint] = {}

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        decision = super().decide(request, params)
        if decision.hands_off and releases.is_layerwise(self._half):
            # The connector raises in the scheduler at any other prefill leg.
            if request.sampling_params is None:
                decision.hands_off, decision.mistake = False, "the layerwise mode hands off only a completion"
            else:
                gate.end_after_one_token(request)
        if decision.hands_off and not self._senders.take(check.name_of(self.terms, params), request):
            decision.hands_off = False
            decision.mistake = None if params.get(LISTED) else "another request has the same transfer_id"
        return decision

    def on_load(self, request: HandedRequest, wanted: int) -> None:
        prompt, length = self.prompt(request), request.num_prompt_tokens
        need = self._for_workers[request.request_id] = fingerprint.needed(prompt, wanted)
        # From 0.36 a drafter may compute the prompt's end again, which a prefill server without it has too.
        if wanted < length and not self.has_windows and self._counts(wanted) == self._counts(length):
            need |= fingerprint.needed(prompt, length)

    def finish(
        self, inner: gate.Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> gate.Finish:
        if not hands_off:
            return inner(request, blocks)
        status = request.status
        if status is type(status)["FINISHED_STOPPED"]:
            request.status = type(status)["FINISHED_LENGTH_CAPPED"]
        try:
            holds, answer = inner(request, self._of_prompt(request, blocks))
        finally:
            request.status = status
        params, length = request.kv_transfer_params or {}, request.num_prompt_tokens
        if holds:
            self._held[request.request_id] = params
            self._for_workers[request.request_id] = fingerprint.offered(self.prompt(request), length)
        else:
            self._end_send(params)
        return holds, answer

    def _counts(self, tokens: int) -> dict[int, int]:
        """How many blocks of each attention group a decode server allocates to load so many tokens."""
        slots = tokens + transfer_releases.lookahead_of_loads(self.config)
        return {at: -(-slots // self.groups[at].block_size) for at in self._block_sizes}

    def _of_prompt(self, request: HandedRequest, blocks: Sequence[Any]) -> Sequence[Any]:
        """The blocks without those for the answer and for draft tokens."""
        if request.max_tokens == 1 and self.config.speculative_config is None:
            return blocks
        tables, counts = fields.block_tables(blocks), self._counts(request.num_prompt_tokens)
        cut = tuple(table[: counts.get(at)] for at, table in enumerate(tables))
        return cut if tables is blocks else cut[0]

    def _end_send(self, params: Params) -> None:
        self._senders.end(check.name_of(self.terms, params), stays_taken=LISTED in params)

    def on_report(self, inner: Inner[None], connector_output: KVConnectorOutput) -> None:
        inner(connector_output)
        for request_id in connector_output.finished_sending or ():
            if params := self._held.pop(request_id, None):
                self._end_send(params)

    def tell_workers(self, inner: Inner[object]) -> object:
        metadata = inner()
        if self._for_workers:
            setattr(metadata, PROMPT, self._for_workers)
            self._for_workers = {}
        return metadata


PATCH = Patch(
    name="worker.mooncake-parameters",
    symptom="With Mooncake, a request gets another prompt's KV, or its hand-off hangs or kills a server",
    upstream=(
        "https://github.com/vllm-project/vllm/issues/50719",
        "https://github.com/vllm-project/vllm/issues/46008",
    ),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=(*gate.NEEDS, "worker.mooncake-failures"),
    connector="MooncakeConnector",
    messages=(
        "Got invalid KVTransferParams: ",
        "assert not self.is_kv_consumer",
        "assert not self.is_kv_producer",
        Message("TypeError: unhashable type: 'list'", within="request_finished"),
    ),
    cause="The request's kv_transfer_params were incomplete, or meant for the other server",
)
