"""Reads what a request says about its prefill server. A client can put anything there."""

import contextlib
import operator
import reprlib
from array import array
from typing import Any

from kv_patches.connectors.ascend_mooncake.protocols import ReqMeta
from kv_patches.dcp.layout import MAX_STAGE_RANKS, Layout, Unservable

ADDRESS = ("remote_host", "remote_port", "remote_request_id")
REQUIRED = (*ADDRESS, "remote_engine_id", "remote_block_ids")
MAX_PORT = 65535
_LISTS = (list, tuple)

Nodes = dict[int, tuple[str, str]]
"""The host and engine id behind each handshake port."""


of_server = operator.attrgetter(
    "remote_host",
    "remote_port",
    "remote_engine_id",
    "remote_ptp_size",
    "remote_dcp_size",
    "remote_pcp_size",
    "remote_block_size",
)
"""The parameters that are the same for every request from one prefill server."""


def prefill_layout(configured: Layout, *server: Any) -> Layout:
    """Raises `Unservable` if anything `of_server` is malformed. `configured` supplies what may be omitted."""
    host, port, engine_id, tp, dcp, pcp, block_size = server
    if type(host) is not str or not host:
        raise malformed("remote_host", host, "a host name or address")
    if type(engine_id) is not str:
        raise malformed("remote_engine_id", engine_id, "a string")
    tp, block_size = configured.tp if tp is None else tp, block_size or configured.block_size
    for name, value, limit in (
        ("remote_ptp_size", tp, MAX_STAGE_RANKS),
        ("remote_dcp_size", dcp, MAX_STAGE_RANKS),
        ("remote_pcp_size", pcp, MAX_STAGE_RANKS),
        ("remote_block_size", block_size, 1 << 24),
        ("remote_port", port, MAX_PORT),
    ):
        if type(value) is not int or not 0 < value <= limit:
            raise malformed(name, value, f"a whole number from 1 to {limit}")
    if port + tp * pcp * configured.pp - 1 > MAX_PORT:
        raise malformed("remote_port", port, "low enough to leave a port for each rank")
    return Layout(tp, dcp, configured.pp, pcp, block_size)


def check_block_ids(tables: object) -> None:
    try:
        if not isinstance(tables, _LISTS) or not any(tables):
            raise TypeError
        for table in tables:
            if not isinstance(table, _LISTS):
                raise TypeError
            # Checks a million tokens' ids at the speed of C.
            array("I", table)
    except (TypeError, OverflowError):
        raise malformed("remote_block_ids", tables, "a list of block ids for each cache group") from None


def nodes(meta: ReqMeta) -> Nodes:
    """Where the ranks of a prefill server on several nodes are, as far as it names their ports."""
    mapping = meta.remote_multi_nodes_meta_mapping
    if not mapping:
        return {}
    found = {}
    try:
        for entry in mapping.values():
            host = entry.get("host", meta.remote_host)
            engine_id = entry.get("engine_id", meta.remote_engine_id)
            if type(host) is not str or type(engine_id) is not str:
                raise TypeError
            if "handshake_port" in entry:
                found[int(entry["handshake_port"])] = host, engine_id
    except (AttributeError, TypeError, ValueError, OverflowError):
        expected = "a host, an engine_id and a handshake_port for each rank"
        raise malformed("remote_multi_nodes_meta_mapping", mapping, expected) from None
    return found


def ports_to_release(meta: ReqMeta, configured: Layout) -> dict[int, str]:
    """The host of every port that may hold a refused request. Empty if its address is of no use.

    The refused sizes cannot be trusted, so this errs towards more: a rank ignores a request that it lacks.
    """
    port, host = _number(meta.remote_port, MAX_PORT), meta.remote_host
    if not (port and host and isinstance(host, str) and isinstance(meta.remote_request_id, str)):
        return {}
    tp = max(configured.tp, _number(meta.remote_ptp_size, MAX_STAGE_RANKS))
    pcp = max(1, _number(meta.remote_pcp_size, MAX_STAGE_RANKS // tp))
    ports = dict.fromkeys(range(port, min(port + tp * pcp * configured.pp, MAX_PORT + 1)), host)
    with contextlib.suppress(Unservable):
        replica = range(port, min(port + MAX_STAGE_RANKS * configured.pp, MAX_PORT + 1))
        ports |= {named: node[0] for named, node in nodes(meta).items() if named in replica}
        # Some releases name no ports, and list the hosts by rank.
        for rank, entry in (meta.remote_multi_nodes_meta_mapping or {}).items():
            if (
                "handshake_port" not in entry
                and (offset := _number(rank, MAX_PORT))
                and port + offset in ports
            ):
                ports[port + offset] = entry.get("host", host)
    return ports


def _number(value: Any, limit: int) -> int:
    """0 if `value` does not spell a number from 1 to `limit`."""
    try:
        return int(value) if 0 < int(value) <= limit else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def malformed(name: str, value: object, expected: str) -> Unservable:
    found = "missing" if value is None else reprlib.repr(value)
    return Unservable(f"{name} in kv_transfer_params must be {expected}, and is {found}")
