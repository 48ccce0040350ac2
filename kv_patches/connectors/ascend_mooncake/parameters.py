"""Checks a hand-off before one of vllm-ascend's Mooncake connectors acts on it.

Symptom: a list of prompts is answered from another prompt's KV. A request that is meant for the other
server, or has a field of `kv_transfer_params` missing, kills the engine or keeps its blocks for ever.

Cause: the connectors take every field on trust, and ask for their role only in the workers.

Rule: `check`.
"""

import functools
from typing import Any

from kv_patches.connectors.ascend_mooncake import params, releases
from kv_patches.connectors.ascend_mooncake.protocols import PullingHalf
from kv_patches.engine.protocols import Request
from kv_patches.runtime import ASCEND, Message, Patch
from kv_patches.transfer.handoff import check, fields, fingerprint, gate
from kv_patches.transfer.handoff.check import BLOCKS, Action, Decision, Extent, Pairing, Terms
from kv_patches.transfer.handoff.fields import COUNT, Params

_PROMPT_LENGTH = "remote_num_prompt_tokens"
_VIRTUAL_FIELDS = dict.fromkeys(params.REQUIRED, fields.ANYTHING) | {
    BLOCKS: fields.FieldType("more than nothing", bool)
}


def _extent(half: PullingHalf, given: Params, wanted: int) -> Extent:
    size = given.get("remote_block_size") or half.block_size
    return Extent(blocks=given.get("num_prompt_blocks") or None, block_sizes=[size])


class EarlyGate(gate.Gate):
    """For a connector that acts on a hand-off as soon as it is asked. It hears only of one that fits.

    The prefill server's timeout frees any other.
    """

    def __init__(self, connector: gate.GatedConnector, terms: Terms) -> None:
        self._half = connector.connector_scheduler
        super().__init__(connector, terms)

    def decide(self, request: Request, params: Params) -> Decision:
        decision, length = super().decide(request, params), request.num_prompt_tokens
        if decision.load is Action.LOAD and not decision.is_final:
            wanted = check.loadable(self.terms, params, self._half._state_prefill_token_count(length), length)
            decision.mistake = check.misfit(self.terms, params, wanted, lambda: self.prompt(request))
        if decision.mistake or decision.load is Action.RELEASE:
            decision.load = Action.IGNORE
        return decision


def gate_of(connector: gate.GatedConnector) -> gate.Gate:
    """The worker of a kv_both server reports no load or release, so such a server does neither."""
    half: PullingHalf = connector.connector_scheduler
    role, stages_kv = half.vllm_config.kv_transfer_config.kv_role, releases.stages_kv(connector)
    has_virtual_loads = not stages_kv and releases.has_virtual_loads(type(half).__module__)
    terms = Terms(
        Pairing.BY_ANSWER,
        role,
        loads=role == "kv_consumer",
        hands_off=role == "kv_producer",
        load_fields=params.FIELDS,
        extent=functools.partial(_extent, half),
        virtual_fields=_VIRTUAL_FIELDS if has_virtual_loads else None,
    )
    return (EarlyGate if stages_kv else gate.Gate)(connector, terms)


def keep_cache_config(connector: Any) -> None:
    """The D2RH connector skips its base class's `__init__`, and from vLLM 0.35 each load asks for this."""
    half = connector.connector_scheduler or connector.connector_worker
    connector._kv_cache_config = half.kv_cache_config


def pull_gate_of(connector: gate.GatedConnector) -> gate.Gate | None:
    """The schedulers that offload sparse KV are left alone, and so is a benchmark, which forges hand-offs."""
    half = connector.connector_scheduler
    transfer = half.vllm_config.kv_transfer_config
    if type(half).__module__ != releases.PULL_HALF or transfer.get_from_extra_config(
        "local_decode_benchmark", False
    ):
        return None
    listed = {**params.REQUIRED, BLOCKS: fields.BLOCK_TABLES, _PROMPT_LENGTH: COUNT}
    if lease := releases.lease_duration(half):
        listed["remote_kv_lease_duration"] = fields.FieldType(
            f"{lease}, as kv_lease_duration is here", lambda value: type(value) is int and value == lease
        )
    has_virtual_loads = releases.has_virtual_loads(releases.PULL_METADATA)
    terms = Terms(
        Pairing.BY_ANSWER,
        transfer.kv_role,
        loads=transfer.is_kv_consumer,
        hands_off=transfer.is_kv_producer,
        load_fields={**listed, fingerprint.FIELD: fingerprint.TYPE},
        extent=lambda given, wanted: Extent(given[_PROMPT_LENGTH]),
        virtual_fields={**_VIRTUAL_FIELDS, _PROMPT_LENGTH: COUNT} if has_virtual_loads else None,
    )
    return gate.Gate(connector, terms)


PATCH = Patch(
    name="worker.ascend-parameters",
    symptom="With vllm-ascend's Mooncake, a request gets another prompt's KV, or kills the wrong server",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/16723",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.18"),
    not_needed={},
    needs=(*gate.NEEDS, "worker.ascend-layerwise-failures"),
    connector="MooncakeConnectorV1",
    other_connectors=(
        "MooncakeHybridConnector",
        "MooncakeLayerwiseConnector",
        "MooncakePullConnector",
        "MooncakeD2RHConnectorV1",
    ),
    messages=(
        "Producer Mooncake scheduler cannot acknowledge a receive request",
        "Mooncake kv_lease_duration mismatch",
        "Got invalid KVTransferParams",
        "assert self.kv_recv_thread is not None",
        "KeyError: 'remote_cached_tokens'",
        Message("assert num_external_tokens == 0", is_common=True),
    ),
    cause="The request's kv_transfer_params were incomplete, or meant for the other server",
)
