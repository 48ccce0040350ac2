"""What can come of a check, what `kv_checksum` makes of it, and how an operator gets to see it."""

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple

from kv_patches.runtime import Intervention, logger
from kv_patches.runtime.peers import PEERS

SETTING = "kv_checksum"


class Mode(IntEnum):
    OFF = 0
    REPORT = 1
    ENFORCE = 2
    REQUIRE = 3


def mode_of(extra: dict[str, Any]) -> Mode:
    """The strictest in a connector's extra config, and in those of a `MultiConnector`'s children."""
    given = extra.get(SETTING, "off")
    name = str(given).strip().upper()
    if name not in Mode.__members__:
        raise ValueError(
            f"{SETTING} in kv_connector_extra_config must be off, report, enforce or require, not {given!r}"
        )
    listed = extra.get("connectors")  # Another connector may have a setting of that name.
    children = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list | tuple) else []
    nested = (each.get("kv_connector_extra_config") or {} for each in children)
    return max([Mode[name], *map(mode_of, nested)])


class Reason(str, Enum):
    """Why a load is not checked."""

    NO_CHECKSUM = "no_checksum"
    MALFORMED = "malformed"
    MISSING_RANK = "missing_rank"
    DEVICE = "device"
    UNKNOWN_PAGES = "unknown_pages"
    UNLIKE_PAGES = "unlike_pages"
    UNEQUAL_REPLICAS = "unequal_replicas"
    NO_COMMON_BLOCK = "no_common_block"


class LoadState(str, Enum):
    SOUND = "sound"
    CORRUPT = "corrupt"
    UNCHECKED = "unchecked"


class LoadVerdict(NamedTuple):
    result: LoadState
    reason: Reason | None = None
    """Why a part of the load, or all of it, was not compared."""
    compared: int = 0
    """The tokens that were compared in every group."""
    group: int | None = None
    ranks: Sequence[int] = ()
    tokens: Sequence[tuple[int, int]] = ()
    """The runs of tokens that differ, each up to but not including its end."""

    def as_json(self) -> dict[str, object]:
        known = self._asdict() | {"result": self.result.value, "reason": self.reason and self.reason.value}
        return {name: value for name, value in known.items() if value not in (None, ())}


CHECKED = Intervention("checked_loads", "Loads that were compared with the prefill server's checksum")
CORRUPT = Intervention("corrupt_loads", "Checked loads whose bytes were not the prefill server's")
UNCHECKED = Intervention(
    "unchecked_loads",
    "Loads that were to be checked and could not be",
    reasons=[each.value for each in Reason],
)


def passes(verdict: LoadVerdict, mode: Mode, request: Any) -> bool:
    """Counts and logs the verdict, and says whether the request may use its load."""
    name, params = request.request_id, request.kv_transfer_params or {}
    address = (
        params.get("remote_bootstrap_addr") or f"{params.get('remote_host')}:{params.get('remote_port')}"
    )
    peer = str(address)[:200]
    if verdict.reason:
        reason = verdict.reason.value
        UNCHECKED.record("request %r from %r (%s)", name, peer, reason, reason=reason)
        if mode is Mode.REQUIRE:
            logger.warning(
                "kv-patches: kv_checksum requires a check, and request %r from %r has none: %s",
                name,
                peer,
                reason,
            )
        return mode < Mode.REQUIRE
    CHECKED.record("request %r from %r", name, peer)
    if verdict.result is LoadState.CORRUPT:
        CORRUPT.record("request %r from %r", name, peer)
        PEERS.count("corrupt", params)
        logger.error(
            "kv-patches: KV checksum mismatch: request %r from %r, cache group %d, ranks %s, tokens %s",
            name,
            peer,
            verdict.group,
            ", ".join(map(str, verdict.ranks)),
            ", ".join(f"{start}-{end - 1}" for start, end in verdict.tokens[:16]),
        )
    return verdict.result is LoadState.SOUND or mode < Mode.ENFORCE
