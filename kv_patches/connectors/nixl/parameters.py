"""Checks a hand-off before `NixlConnector` acts on it.

Symptom: a list of prompts is answered from another prompt's KV, which stays in the prefix cache. A longer
prompt, or `kv_transfer_params` with a field missing or empty, kills the decode engine.

Cause: the connector promises to load the whole prompt from whatever blocks the request names.

Rule: `check`. NIXL lets a server of any role do either half. `push_parameters` has the push connector.
"""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from kv_patches.connectors.nixl import layouts, releases
from kv_patches.connectors.nixl.protocols import NixlScheduler
from kv_patches.connectors.nixl.side_channel import Address, BlockSizeQuestion
from kv_patches.connectors.nixl.unlike_dcp import TokenShares
from kv_patches.engine.added_fields import DCP, LEASE
from kv_patches.runtime import VLLM, Message, Patch, Side, state_of
from kv_patches.transfer.handoff import fields, fingerprint, gate
from kv_patches.transfer.handoff.check import BLOCKS, Action, Decision, Extent, Pairing, Terms
from kv_patches.transfer.handoff.fields import COUNT, NUMBER, TEXT, Params, omissible, optional
from kv_patches.transfer.handoff.prompts import HandedRequest

_RANKS = omissible(fields.RANKS)
FIELDS = {
    "remote_engine_id": TEXT,
    "remote_request_id": TEXT,
    "remote_host": TEXT,
    "remote_port": fields.PORT_OR_DIGITS,
    "tp_size": _RANKS,
    "remote_registration_generation": omissible(COUNT),
    fingerprint.FIELD: fingerprint.TYPE,
}
HINTS = {
    "remote_num_tokens": optional(COUNT),
    "remote_block_size": optional(COUNT),
    "remote_blocks_expiry_time": optional(NUMBER),
    "remote_lease_extension": optional(NUMBER),
    DCP: optional(TEXT),
}
_STATES_TWICE = "this release would run the last token through a Mamba state twice. Use vLLM 0.19 or later"


def peer_fields() -> fields.Fields:
    return {**FIELDS, **dict.fromkeys(releases.load_fields() & {"pp_size", "dcp_size"}, _RANKS)}


@functools.cache
def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


class NixlGate(gate.Gate):
    def __init__(self, connector: gate.GatedConnector) -> None:
        half = self._half = connector.connector_scheduler
        read = releases.load_fields()
        self._dcp = TokenShares(half.vllm_config.parallel_config, is_mapped="dcp_size" in read)
        self._questions: dict[int, BlockSizeQuestion] = {}
        """By the identity of a request's `kv_transfer_params`, until the request ends."""
        self._latest: WeakValueDictionary[Address, BlockSizeQuestion] = WeakValueDictionary()
        """Thousands of waiting requests may name one server, and share a socket."""
        self._unloadable = _STATES_TWICE if releases.loads_states_twice(half) else None
        # With a buffer on the host, the connector saves for a hand-off in place of starting the load.
        does_both = not half.use_host_buffer
        # Only an MLA model's cache groups may differ from those of its peer.
        is_mla = half.vllm_config.model_config.use_mla
        tables = fields.BLOCK_TABLES if is_mla else fields.block_tables_for(len(half.blocks_per_sw))
        terms = Terms(
            Pairing.BY_ANSWER,
            half.vllm_config.kv_transfer_config.kv_role,
            loads=True,
            hands_off=True,
            load_fields={BLOCKS: tables, **peer_fields()},
            hints=HINTS,
            extent=self._extent,
            loads_and_hands_off=does_both,
            loads_last_turn=does_both and releases.loads_last_turn(half),
            layout=state_of(half, layouts.own_layout),
        )
        super().__init__(connector, terms)

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        if params.get(BLOCKS) and fields.BLOCK_IDS.accepts(params[BLOCKS]):
            params[BLOCKS] = fields.block_tables(params[BLOCKS])  # The worker dies of a flat list.
        decision = super().decide(request, params)
        if decision.load is Action.LOAD and (reason := self._unloadable or self._dcp.mismatch(params)):
            decision.load, decision.mistake = Action.RELEASE, reason
        return decision

    def _extent(self, params: Params, wanted: int) -> Extent:
        """How much KV the hand-off names. It gives no block size, and that may be a fraction of ours."""
        half: NixlScheduler = self._half
        tokens, [table, *others] = params.get("remote_num_tokens") or None, params[BLOCKS]
        if half._is_hma_required or others or half.vllm_config.model_config.is_attention_free:
            return Extent(tokens)
        parallel, drafts = half.vllm_config.parallel_config, half.vllm_config.speculative_config
        size = (
            half.block_size * parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        )
        # The releases that give their DCP size also pair larger blocks with smaller ones.
        if tokens and "dcp_size" in params and len(table) * size < wanted:
            return Extent(tokens)
        sizes, question = layouts.readable_sizes(half, _divisors(size)), self._questions.get(id(params))
        if self._dcp.is_in_doubt(params) or not (tokens or params.get(fingerprint.FIELD)):
            # With nothing else to go by, twice as many blocks may be another prompt's, or another DCP's.
            theirs = self._dcp.tokens_per_block(question.size) if question and question.size else size
            sizes = [theirs if theirs in sizes else size]
        return Extent(tokens, len(table), sizes, drafts.num_speculative_tokens + 1 if drafts else 0)

    def awaits_peer(self, params: Params, wanted: int) -> bool:
        if id(params) not in self._questions:
            extent = self._extent(params, wanted)._replace(tokens=None)
            if len(extent.block_sizes) != 1 or not extent.misfit(wanted):
                return False
            smaller = extent._replace(block_sizes=_divisors(extent.block_sizes[0])[:-1])
            if smaller.misfit(wanted) and smaller.misfit(wanted - 1):
                return False
            address = params["remote_host"], int(params["remote_port"])
            if (question := self._latest.get(address)) is None or not question.is_open():
                question = self._latest[address] = BlockSizeQuestion(address)
            self._questions[id(params)] = question
        return self._questions[id(params)].is_open()

    def may_be_read_again(self, request: HandedRequest, params: Params) -> bool:
        """A read that fails releases nothing. If the blocks go meanwhile, the lease shows that."""
        has_failed = (
            request.status.name == "FINISHED_ERROR"
            and len(request.all_token_ids) == request.num_prompt_tokens
        )
        return has_failed and bool(params.get(LEASE))

    def finish(
        self, inner: gate.Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> gate.Finish:
        self._questions.pop(id(request.kv_transfer_params), None)
        holds, answer = super().finish(inner, request, blocks, hands_off)
        if answer and fingerprint.FIELD in answer:
            answer |= self._dcp.statement()
            # The blocks have the KV of what the leg has generated too, which a router may append.
            if (
                request.num_prompt_tokens
                < (length := request.num_computed_tokens)
                < len(request.all_token_ids)
            ):
                answer[fingerprint.FIELD] |= fingerprint.offered(self.prompt(request, length), length)
        return holds, answer


PATCH = Patch(
    name="worker.nixl-parameters",
    symptom="With NIXL, a request gets another prompt's KV, or its kv_transfer_params kill the engine",
    upstream=(),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.18"),
    not_needed={},
    needs=(*gate.NEEDS, "worker.nixl-failures"),
    connector="NixlConnector",
    messages=(
        "Got invalid KVTransferParams: ",
        "assert num_local_blocks <= len(remote_group)",
        "assert num_local_blocks <= num_remote_blocks",
        "assert num_decode_blocks <= len(prefill_group)",
        Message("assert num_external_tokens == 0", is_common=True),
        Message("KeyError: 'remote_...", within="add_new_req_to_recv"),
    ),
    cause="The request's kv_transfer_params were incomplete, or named the KV of another prompt",
    side=Side.DECODE,
)
