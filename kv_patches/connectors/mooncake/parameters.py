"""Checks a hand-off before vLLM's `MooncakeConnector` acts on it.

Symptom: a list of prompts is answered from another prompt's KV, and leaks the prefill server's blocks, as
`n` above 1 does. A request hangs if its parameters are incomplete, or its first token stops it. One that is
meant for the other server, or asks for `prompt_logprobs`, kills a server.

Cause: the connector promises the load before it looks at the parameters, and asserts its role. The prefill
server keeps one request for each `transfer_id`, and only if it has ended at its length.

Rules: those of `handoff/check.py`, and for the prefill server:
1. A `transfer_id` is its first request's until that one's blocks are free.
2. The decode server pulls whatever happens, so a request that stops is handed off too.
3. Only the prompt's blocks are handed off. The worker sends the last of those that it is given.
4. The router passes no answer on, so the fingerprints meet in the worker: see `pulled_prompts.py`.
"""

from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.mooncake import releases
from kv_patches.engine.added_fields import LISTED, PROMPT
from kv_patches.engine.protocols import KVConnectorOutput
from kv_patches.runtime import VLLM, Inner, Message, Patch
from kv_patches.transfer.handoff import check, fields, fingerprint, gate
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
        terms = Terms(
            Pairing.BY_TRANSFER_ID,
            half.vllm_config.kv_transfer_config.kv_role,
            loads=not half.is_kv_producer,
            hands_off=not half.is_kv_consumer,
            load_fields=PULL_FIELDS,
            hand_off_fields={"transfer_id": TEXT},
            loads_and_hands_off=True,
        )
        super().__init__(connector, terms)
        self._senders = Claims[HandedRequest]()
        self._held: dict[str, Params] = {}
        self._for_workers: dict[str, Fingerprint] = {}

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        decision = super().decide(request, params)
        if decision.hands_off and not self._senders.take(check.name_of(self.terms, params), request):
            decision.hands_off = False
            decision.mistake = None if params.get(LISTED) else "another request has the same transfer_id"
        return decision

    def on_load(self, request: HandedRequest, wanted: int) -> None:
        self._for_workers[request.request_id] = fingerprint.needed(self.prompt(request), wanted)

    def finish(
        self, inner: gate.Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> gate.Finish:
        if not hands_off:
            return inner(request, blocks)
        status, of_prompt = request.status, self._of_prompt(request, blocks)
        if of_prompt is not None and status is type(status)["FINISHED_STOPPED"]:
            request.status = type(status)["FINISHED_LENGTH_CAPPED"]
        try:
            holds, answer = inner(request, blocks if of_prompt is None else of_prompt)
        finally:
            request.status = status
        params, length = request.kv_transfer_params or {}, request.num_prompt_tokens
        if holds:
            self._held[request.request_id] = params
            self._for_workers[request.request_id] = fingerprint.offered(self.prompt(request), length)
        else:
            self._end_send(params)
        return holds, answer

    def _of_prompt(self, request: HandedRequest, blocks: Sequence[Any]) -> Sequence[Any] | None:
        """The blocks that hold the prompt. None if a sliding window has moved past it."""
        if request.max_tokens == 1:
            return blocks
        if releases.has_windows(self._half):
            return blocks if request.num_computed_tokens <= request.num_prompt_tokens else None
        parallel = self.config.parallel_config
        shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        count = -(-request.num_prompt_tokens // (self.config.cache_config.block_size * shards))
        tables = fields.block_tables(blocks)
        return tuple(table[:count] for table in tables) if tables is blocks else blocks[:count]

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
