"""The terms of `worker.ascend-parameters` for the layerwise connector. The rules are in `handoff/check.py`.

Here the decode server names its blocks first, and the proxy passes that on with the prompt. So:

1. The decode server adds its prompt's fingerprint.
2. The prefill server compares that, and the number of blocks, with its own prompt.
3. If they differ it writes nothing, and tells each decode rank that the load has failed. It does so when
   the request ends, as it would send the done signal: a decode rank ignores a signal that is too early.
"""

import math
from collections.abc import Sequence
from typing import Any

from kv_patches.connectors.ascend_layerwise import decode_legs, releases, signals
from kv_patches.connectors.ascend_layerwise.protocols import LayerwiseHalf
from kv_patches.runtime import state_of
from kv_patches.transfer.handoff import fields, fingerprint, gate, layouts
from kv_patches.transfer.handoff.check import BLOCKS, Action, Decision, Pairing, Terms
from kv_patches.transfer.handoff.fields import COUNT, PORT, RANKS, TEXT, Params
from kv_patches.transfer.handoff.prompts import HandedRequest

FIELDS = {
    BLOCKS: fields.BLOCK_TABLES,
    "remote_engine_id": TEXT,
    "remote_host": TEXT,
    "remote_port": PORT,
    "remote_cached_tokens": COUNT,
    "remote_block_size": fields.list_of(fields.whole_number(1)),
    "remote_tp_size": RANKS,
    "remote_dcp_size": RANKS,
    "remote_pcp_size": RANKS,
    fingerprint.FIELD: fingerprint.TYPE,
}
"""What the proxy passes on to the prefill server."""


def _ranks_to_tell(request: HandedRequest) -> list[tuple[str, int]]:
    """The host and port of each decode rank that waits for a request which is refused here."""
    return []


def _tell(ranks: list[tuple[str, int]], request_id: str) -> None:
    for host, port in ranks:
        if not signals.send_failure(host, port, request_id, senders=1, sender="scheduler"):
            return


class LayerwiseGate(gate.Gate):
    def __init__(self, connector: gate.GatedConnector) -> None:
        self._half: LayerwiseHalf = connector.connector_scheduler
        role = self._half.vllm_config.kv_transfer_config.kv_role
        terms = Terms(
            Pairing.BY_CALLBACK,
            role,
            loads=role != "kv_producer",
            hands_off=role == "kv_producer",
            load_fields={"metaserver": TEXT},
            hand_off_fields=FIELDS,
            virtual_fields={},
            layout={layouts.KV_TYPE: None},  # The prefill server can quantize what it sends.
        )
        super().__init__(connector, terms)

    def _length(self, request: HandedRequest) -> int:
        """How many tokens of KV are sent. A hybrid model's KV lacks the prompt's last token."""
        is_cut = releases.cuts_prompts(self._half) and request.num_prompt_tokens > 1
        return request.num_prompt_tokens - is_cut

    def decide(self, request: HandedRequest, params: Params) -> Decision:
        decision = super().decide(request, params)
        if decision.load is Action.LOAD:
            needed = fingerprint.needed(self.prompt(request), self._length(request))
            state_of(request, decode_legs.for_prefill)[fingerprint.FIELD] = needed
        if decision.hands_off and (mistake := self._misfit(request, params)):
            decision.hands_off, decision.mistake = False, mistake
            ports = range(params["remote_port"], params["remote_port"] + params["remote_tp_size"])
            state_of(request, _ranks_to_tell).extend((params["remote_host"], port) for port in ports)
        return decision

    def _misfit(self, request: HandedRequest, params: Params) -> str | None:
        length, groups = self._length(request), len(self._half.block_size)
        tables, sizes = params[BLOCKS], params["remote_block_size"]
        if min(len(tables), len(sizes)) < groups:
            return f"the decode server has fewer cache groups than this one's {groups}"
        ranks = params["remote_dcp_size"] * params["remote_pcp_size"]
        drafts = self._half.vllm_config.speculative_config
        for table, size in zip(tables, sizes, strict=False):
            spare = len(table) - math.ceil(length / (size * ranks))
            # The decode server drops a block of a hybrid model's table, and takes more for draft tokens.
            is_short = spare < -releases.cuts_prompts(self._half)
            is_long = groups == ranks == 1 and spare > 1 + (drafts.num_speculative_tokens if drafts else 0)
            if is_short or is_long:
                return f"the hand-off has {len(table)} blocks, which does not fit a prompt of {length} tokens"
        if needed := params.get(fingerprint.FIELD):
            return fingerprint.mismatch(fingerprint.offered(self.prompt(request), length), needed)
        return None

    def finish(
        self, inner: gate.Finisher, request: HandedRequest, blocks: Sequence[Any], hands_off: bool
    ) -> gate.Finish:
        if ranks := state_of(request, _ranks_to_tell):
            self._half.executor.submit(_tell, ranks, request.request_id)
        return super().finish(inner, request, blocks, hands_off)
