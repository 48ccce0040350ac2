"""Checks a hand-off before one of vllm-ascend's Mooncake connectors acts on it.

Symptom: a list of prompts is answered from another prompt's KV. A request that is meant for the other
server, or has a field of `kv_transfer_params` missing, kills the engine or keeps its blocks for ever.

Cause: the connectors take every field on trust, and ask for their role only in the workers.

Rule: `check`.
"""

import functools
import sys
from typing import Any, Protocol

from kv_patches.connectors.ascend_layerwise import parameters as layerwise
from kv_patches.connectors.ascend_layerwise import samples as layerwise_samples
from kv_patches.runtime import ASCEND, Message, Patch, defines, members, release
from kv_patches.scheduler.releases import expects
from kv_patches.transfer.handoff import fields, fingerprint, gate
from kv_patches.transfer.handoff.check import BLOCKS, Extent, Pairing, Terms
from kv_patches.transfer.handoff.fields import COUNT, PORT, RANKS, TEXT, Params, omissible, optional

_FOLDER = "vllm_ascend.distributed.kv_transfer.kv_p2p"
_V1, _HYBRID = f"{_FOLDER}.mooncake_connector", f"{_FOLDER}.mooncake_hybrid_connector"
_PULL, _PULL_HALF = f"{_FOLDER}.mooncake.connector", f"{_FOLDER}.mooncake.pull_scheduler"


def _is_node(entry: object) -> bool:
    named = {"host": omissible(TEXT), "engine_id": omissible(TEXT), "handshake_port": omissible(PORT)}
    return isinstance(entry, dict) and not fields.malformed(entry, named)


NODES = fields.map_of("a host, an engine_id and a handshake_port for each rank", _is_node)
_ADDRESS = {"remote_engine_id": TEXT, "remote_host": TEXT, "remote_port": PORT}
FIELDS = {
    BLOCKS: fields.BLOCK_IDS,
    **_ADDRESS,
    "remote_request_id": TEXT,
    "remote_ptp_size": optional(RANKS),
    "remote_dcp_size": omissible(RANKS),
    "remote_pcp_size": omissible(RANKS),
    "remote_block_size": optional(fields.whole_number(0, 1 << 24)),
    "num_prompt_blocks": omissible(COUNT),
    "remote_multi_nodes_meta_mapping": optional(NODES),
    "remote_group_page_tokens": optional(fields.list_of(COUNT)),
    "remote_group_first_pages": optional(fields.list_of(COUNT)),
    fingerprint.FIELD: fingerprint.TYPE,
}
_PROMPT_LENGTH = "remote_num_prompt_tokens"
_VIRTUAL_FIELDS = {
    BLOCKS: fields.FieldType("more than nothing", bool),
    **dict.fromkeys((*_ADDRESS, "remote_request_id"), fields.ANYTHING),
}


class _AscendSchedulerHalf(Protocol):
    vllm_config: Any
    block_size: int


def _extent(half: _AscendSchedulerHalf, params: Params, wanted: int) -> Extent:
    size = params.get("remote_block_size") or half.block_size
    return Extent(blocks=params.get("num_prompt_blocks") or None, block_sizes=[size])


def _install_pulling(connector: gate.GatedConnector) -> None:
    """Puts a gate on a connector that pulls. The worker of a kv_both server reports no load or release."""
    half: _AscendSchedulerHalf = connector.connector_scheduler
    role = half.vllm_config.kv_transfer_config.kv_role
    has_virtual_loads = hasattr(sys.modules[type(half).__module__].ReqMeta, "do_virtual")
    terms = Terms(
        Pairing.BY_ANSWER,
        role,
        loads=role == "kv_consumer",
        hands_off=role == "kv_producer",
        load_fields=FIELDS,
        extent=functools.partial(_extent, half),
        virtual_fields=_VIRTUAL_FIELDS if has_virtual_loads else None,
    )
    gate.Gate(connector, terms)


def _install_pull(connector: gate.GatedConnector) -> None:
    """The schedulers that offload sparse KV are left alone, and so is a benchmark, which forges hand-offs."""
    half = connector.connector_scheduler
    transfer = half.vllm_config.kv_transfer_config
    if type(half).__module__ != _PULL_HALF or transfer.get_from_extra_config("local_decode_benchmark", False):
        return
    listed = {BLOCKS: fields.BLOCK_TABLES, **_ADDRESS, "remote_request_id": TEXT, _PROMPT_LENGTH: COUNT}
    if lease := getattr(half, "_kv_lease_duration", None):
        listed["remote_kv_lease_duration"] = fields.FieldType(
            f"{lease}, as kv_lease_duration is here", lambda value: type(value) is int and value == lease
        )
    has_virtual_loads = hasattr(sys.modules[f"{_FOLDER}.mooncake.metadata"].ReqMeta, "do_virtual")
    terms = Terms(
        Pairing.BY_ANSWER,
        transfer.kv_role,
        loads=transfer.is_kv_consumer,
        hands_off=transfer.is_kv_producer,
        load_fields={**listed, fingerprint.FIELD: fingerprint.TYPE},
        extent=lambda params, wanted: Extent(params[_PROMPT_LENGTH]),
        virtual_fields={**_VIRTUAL_FIELDS, _PROMPT_LENGTH: COUNT} if has_virtual_loads else None,
    )
    gate.Gate(connector, terms)


_PULLING_SEAMS = members("MooncakeConnectorScheduler", "vllm_config", "block_size")

PATCH = Patch(
    name="worker.ascend-parameters",
    symptom="With vllm-ascend's Mooncake, a request gets another prompt's KV, or kills the wrong server",
    upstream=("https://github.com/vllm-project/vllm-ascend/issues/16723",),
    engine=ASCEND,
    offered=">=0.18",
    tested=ASCEND.tested(">=0.18"),
    not_needed={},
    hooks=(
        gate.hook(_V1, "MooncakeConnector", _install_pulling, _PULLING_SEAMS),
        gate.hook(
            _HYBRID,
            "MooncakeConnector",
            _install_pulling,
            _PULLING_SEAMS,
            when=defines(_HYBRID) | release(ASCEND, ">=0.23"),
        ),
        *layerwise.HOOKS,
        layerwise_samples.HOOK,
        gate.hook(
            _PULL,
            "MooncakePullConnector",
            _install_pull,
            (
                f"{_PULL_HALF}:MooncakePullConnectorScheduler.vllm_config",
                f"{_FOLDER}.mooncake.metadata:ReqMeta",
            ),
            when=defines(_PULL) | release(ASCEND, ">=0.28"),
        ),
        expects(f"{_PULL_HALF}:MooncakePullConnectorScheduler._kv_lease_duration", release(ASCEND, ">=0.35")),
        expects(f"{_V1}:ReqMeta.do_virtual", where=release(ASCEND, ">=0.35")),
        *gate.SHARED_HOOKS,
    ),
    needs=(*gate.NEEDS, "worker.ascend-layerwise-failures"),
    connector="MooncakeConnectorV1",
    other_connectors=("MooncakeHybridConnector", "MooncakeLayerwiseConnector", "MooncakePullConnector"),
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
