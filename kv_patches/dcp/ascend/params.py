"""Reads what a request says about its prefill server. A client can put anything there.

`meta` is the connector's `ReqMeta`, which holds the `kv_transfer_params` as they came.
"""

import contextlib
import reprlib
from array import array
from typing import Any

from kv_patches.dcp.layout import MAX_STAGE_RANKS, Layout, Unservable

ADDRESS = ("remote_host", "remote_port", "remote_request_id")
REQUIRED = (*ADDRESS, "remote_engine_id", "remote_block_ids")
MAX_PORT = 65535

Nodes = dict[int, tuple[str, str]]
"""The host and engine id behind each handshake port."""


def prefill_layout(meta: Any, configured: Layout) -> Layout:
    """Raises `Unservable` if any parameter is malformed. `configured` supplies what a request may omit."""
    if type(meta.remote_host) is not str or not meta.remote_host:
        raise _malformed("remote_host", meta.remote_host, "a host name or address")
    if type(meta.remote_request_id) is not str:
        raise _malformed("remote_request_id", meta.remote_request_id, "a string")
    if type(meta.remote_engine_id) is not str:
        raise _malformed("remote_engine_id", meta.remote_engine_id, "a string")
    tp = configured.tp if meta.remote_ptp_size is None else meta.remote_ptp_size
    block_size = meta.remote_block_size or configured.block_size
    dcp, pcp, port = meta.remote_dcp_size, meta.remote_pcp_size, meta.remote_port
    for name, value, limit in (
        ("remote_ptp_size", tp, MAX_STAGE_RANKS),
        ("remote_dcp_size", dcp, MAX_STAGE_RANKS),
        ("remote_pcp_size", pcp, MAX_STAGE_RANKS),
        ("remote_block_size", block_size, 1 << 24),
        ("remote_port", port, MAX_PORT),
    ):
        if type(value) is not int or not 0 < value <= limit:
            raise _malformed(name, value, f"a whole number from 1 to {limit}")
    if port + tp * pcp * configured.pp - 1 > MAX_PORT:
        raise _malformed("remote_port", port, "low enough to leave a port for each rank")
    return Layout(tp, dcp, configured.pp, pcp, block_size)


def check_block_ids(tables: Any) -> None:
    try:
        if not isinstance(tables, list | tuple):
            raise TypeError
        for table in tables:
            if not isinstance(table, list | tuple):
                raise TypeError
            # Checks a million tokens' ids at the speed of C.
            array("I", table)
    except (TypeError, OverflowError):
        raise _malformed("remote_block_ids", tables, "a list of block ids for each cache group") from None


def nodes(meta: Any) -> Nodes:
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
        raise _malformed("remote_multi_nodes_meta_mapping", mapping, expected) from None
    return found


def ports_to_release(meta: Any, configured: Layout) -> dict[int, str]:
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
    return ports


def _number(value: Any, limit: int) -> int:
    """0 if `value` does not spell a number from 1 to `limit`."""
    try:
        return int(value) if 0 < int(value) <= limit else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def _malformed(name: str, value: object, expected: str) -> Unservable:
    found = "missing" if value is None else reprlib.repr(value)
    return Unservable(f"{name} in kv_transfer_params must be {expected}, and is {found}")
