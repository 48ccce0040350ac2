"""Reads the metadata of a transfer-engine `get`, which comes from another process or from a client.

- An explicit address wins over `sender_rank`. A rank that was never registered is an error, because
  the default sender holds another rank's shard.
- The presence of `data_size` decides whether the sender is asked for the size, not its truth.
- Whatever comes out is safe to connect to and to allocate for. Keys that a vendor's build adds are kept.
"""

import operator
import re
import reprlib
from collections.abc import Mapping
from typing import Any

_HOST = re.compile(r"\w[\w.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\]", re.ASCII)


class Malformed(ValueError):
    """The message says which field is wrong, and how."""


def resolve(metadata: object, ranks: Mapping[int, tuple[str, int]]) -> dict[str, Any]:
    """Checks a `get`'s metadata, and returns it with the sender's address and any size that it gives."""
    if not isinstance(metadata, dict):
        raise Malformed(f"it is a {type(metadata).__name__}, not a dict")
    host, port = metadata.get("source_host"), metadata.get("source_port")
    if host is None and port is None and metadata.get("sender_rank") is not None:
        rank = whole_number("sender_rank", metadata["sender_rank"])
        if rank not in ranks:
            raise Malformed(f"sender_rank {rank} was not registered with update_sender_info")
        host, port = ranks[rank]
    resolved: dict[str, Any] = {
        **{name: value for name, value in metadata.items() if name != "sender_rank"},
        "source_host": _host(host),
        "source_port": whole_number("source_port", port, 1, 65535),
    }
    if "data_size" in metadata:
        resolved["data_size"] = whole_number("data_size", metadata["data_size"], 1)
        raw = metadata.get("is_fast_path")
        if raw is not None and not (isinstance(raw, int) and raw in (0, 1)):
            raise Malformed(f"is_fast_path is {reprlib.repr(raw)}, not true or false")
        resolved["is_fast_path"] = bool(raw)
    return resolved


def whole_number(field: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    """Accepts what YAML, JSON and numpy make of an integer."""
    spelled = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
    try:
        number = int(value) if spelled else operator.index(value)
    except (TypeError, ValueError):
        number = None
    if number is None or isinstance(value, bool) or not least <= number <= most:
        raise Malformed(f"{field} is {reprlib.repr(value)}, not a whole number from {least} to {most}")
    return number


def _host(value: object) -> str:
    host = value.strip() if isinstance(value, str) else ""
    if host.lower() == "auto" or not _HOST.fullmatch(host):
        raise Malformed(f"source_host is {reprlib.repr(value)}, not a host name or address")
    return host
