"""Reads what a request says about its prefill server. A client can put anything there."""

import operator
from typing import Any

from kv_patches.connectors.ascend_mooncake import releases
from kv_patches.connectors.ascend_mooncake.protocols import ReqMeta
from kv_patches.dcp.layout import MAX_STAGE_RANKS, Layout, Unservable
from kv_patches.engine.protocols import Request
from kv_patches.runtime import Inner
from kv_patches.transfer.handoff import fields, fingerprint
from kv_patches.transfer.handoff.check import BLOCKS
from kv_patches.transfer.handoff.fields import COUNT, MAX_PORT, PORT, RANKS, TEXT, omissible, optional


def _is_node(entry: object) -> bool:
    named = {"host": omissible(TEXT), "engine_id": omissible(TEXT), "handshake_port": omissible(PORT)}
    return isinstance(entry, dict) and not fields.malformed(entry, named)


NODES = "remote_multi_nodes_meta_mapping"
ADDRESS = {"remote_host": TEXT, "remote_port": PORT, "remote_request_id": TEXT}
REQUIRED = {**ADDRESS, "remote_engine_id": TEXT, BLOCKS: fields.BLOCK_IDS}
FIELDS = {
    **REQUIRED,
    "remote_ptp_size": optional(RANKS),
    "remote_dcp_size": omissible(RANKS),
    "remote_pcp_size": omissible(RANKS),
    "remote_block_size": optional(fields.whole_number(0, 1 << 24)),
    "num_prompt_blocks": omissible(COUNT),
    NODES: optional(fields.map_of("a host, an engine_id and a handshake_port for each rank", _is_node)),
    "remote_group_page_tokens": optional(fields.list_of(COUNT)),
    "remote_group_first_pages": optional(fields.list_of(COUNT)),
    fingerprint.FIELD: fingerprint.TYPE,
}
"""The scheduler's gate checks them all. Without `worker.ascend-parameters`, only a worker's checks run."""
_SIZES = ("remote_ptp_size", "remote_dcp_size", "remote_pcp_size", "remote_block_size")
_OF_SERVER = ("remote_host", "remote_port", "remote_engine_id", *_SIZES)
of_server = operator.attrgetter(*_OF_SERVER)
"""The parameters that are the same for every request from one prefill server."""


def require(name: str, value: object, kind: fields.FieldType | None = None) -> None:
    if not (kind := kind or FIELDS[name]).accepts(value):
        raise Unservable(fields.complaint(name, value, kind.description))


def prefill_layout(configured: Layout, *server: Any) -> Layout:
    """Raises `Unservable` if anything `of_server` is malformed. `configured` supplies what may be omitted."""
    for name, value in zip(_OF_SERVER, server, strict=True):
        require(name, value)
    _, port, _, tp, dcp, pcp, block_size = server
    layout = configured._replace(
        tp=tp or configured.tp, dcp=dcp, pcp=pcp, block_size=block_size or configured.block_size
    )
    require("remote_port", port, fields.whole_number(1, MAX_PORT + 1 - layout.size))
    return layout


def nodes(meta: ReqMeta) -> dict[int, tuple[str, str]]:
    """The host and engine id behind each handshake port that a prefill server on several nodes names."""
    require(NODES, mapping := meta.remote_multi_nodes_meta_mapping or {})
    return {
        entry["handshake_port"]: (
            entry.get("host", meta.remote_host),
            entry.get("engine_id", meta.remote_engine_id),
        )
        for entry in mapping.values()
        if "handshake_port" in entry
    }


def ports_to_release(meta: ReqMeta, configured: Layout) -> dict[int, str]:
    """The host of every port that may hold a refused request. Empty if its address is of no use.

    The refused sizes cannot be trusted, so this errs towards more: a rank ignores a request that it lacks.
    """
    port, host = _number(meta.remote_port, MAX_PORT), meta.remote_host
    if not (port and TEXT.accepts(host) and TEXT.accepts(meta.remote_request_id)):
        return {}
    tp = max(configured.tp, _number(meta.remote_ptp_size, MAX_STAGE_RANKS))
    pcp = max(1, _number(meta.remote_pcp_size, MAX_STAGE_RANKS // tp))
    ports = dict.fromkeys(range(port, min(port + tp * pcp * configured.pp, MAX_PORT + 1)), host)
    mapping = meta.remote_multi_nodes_meta_mapping or {}
    for rank, entry in mapping.items() if FIELDS[NODES].accepts(mapping) else ():
        # Some releases name no ports, and list the hosts by rank.
        named = entry.get("handshake_port", port + _number(rank, MAX_PORT))
        if named in ports or (
            "handshake_port" in entry and 0 <= named - port < MAX_STAGE_RANKS * configured.pp
        ):
            ports[named] = entry.get("host", host)
    return ports


def _number(value: Any, limit: int) -> int:
    """0 if `value` does not spell a number from 1 to `limit`."""
    try:
        return int(value) if 0 < int(value) <= limit else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def pass_on(
    admit: Inner[None], half: object, request: Request, blocks: object, num_external_tokens: int
) -> None:
    """Stock asserts on missing fields, or leaves the request waiting. Only a worker can fail a load."""
    given = request.kv_transfer_params
    if given and given.get("do_remote_prefill") and not given.get("do_virtual"):
        # With no tokens to load and no address, the parameters may be another connector's.
        ours = num_external_tokens > 0 or all(name in given for name in ADDRESS)
        if ours and not releases.is_another_connector(half):
            given |= dict.fromkeys(REQUIRED) | given | {BLOCKS: given.get(BLOCKS) or [[]]}
    admit(request, blocks, num_external_tokens)


def allow_missing(
    add: Inner[None],
    step: object,
    request_id: str,
    local_block_ids: object,
    num_external_tokens: int,
    kv_transfer_params: fields.Params,
) -> None:
    """A request that is rejected before allocation comes here with its parameters unchecked."""
    add(request_id, local_block_ids, num_external_tokens, dict.fromkeys(REQUIRED) | kv_transfer_params)
