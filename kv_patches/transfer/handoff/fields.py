"""What may stand in a field of `kv_transfer_params`. A client can put any JSON there.

A connector lists the fields that it reads. Those that it does not list pass unchecked.
"""

import reprlib
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kv_patches.dcp.layout import MAX_STAGE_RANKS

MAX_PORT = 65535
_LISTS = (list, tuple)

Params = dict[str, Any]


class FieldType(NamedTuple):
    description: str
    accepts: Callable[[Any], object]
    is_required: bool = True


Fields = Mapping[str, FieldType]


def whole_number(least: int, most: int = (1 << 31) - 1) -> FieldType:
    return FieldType(
        f"a whole number from {least} to {most}", lambda value: type(value) is int and least <= value <= most
    )


def omissible(kind: FieldType) -> FieldType:
    """The type of a field that may be absent but not null, which would replace the connector's default."""
    return kind._replace(is_required=False)


def optional(kind: FieldType) -> FieldType:
    """The type of a field that may be absent or null."""
    return FieldType(kind.description, lambda value: value is None or kind.accepts(value), False)


def block_tables(ids: Sequence[Any]) -> Sequence[Sequence[int]]:
    """The block ids as one list for each cache group. A connector with no groups gives a flat list."""
    return ids if ids and isinstance(ids[0], _LISTS) else [ids]


def _are_block_tables(value: object) -> bool:
    if not isinstance(value, _LISTS) or not all(isinstance(table, _LISTS) for table in value):
        return False
    try:
        # Checks a million tokens' ids at the speed of C.
        return sum(len(array("I", table)) for table in value) > 0
    except (TypeError, OverflowError):
        return False


def _is_port(value: object) -> bool:
    """Whether this is a port, as a number or as digits in quotes. NIXL only writes it into an address."""
    if type(value) is str and value.isascii() and value.isdigit() and len(value) <= len(str(MAX_PORT)):
        value = int(value)
    return bool(PORT.accepts(value))


TEXT = FieldType("text", lambda value: type(value) is str and value)
NUMBER = FieldType("a number", lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max)
COUNT = whole_number(0)
RANKS = whole_number(1, MAX_STAGE_RANKS)
PORT = whole_number(1, MAX_PORT)
PORT_OR_DIGITS = FieldType(PORT.description, _is_port)
BLOCK_TABLES = FieldType("a list of block ids for each cache group", _are_block_tables)
BLOCK_IDS = FieldType(
    BLOCK_TABLES.description,
    lambda value: isinstance(value, _LISTS) and _are_block_tables(block_tables(value)),
)
ANYTHING = FieldType("there", lambda value: True)


def block_tables_for(groups: int) -> FieldType:
    return FieldType(
        f"a list of block ids for each of {groups} cache groups",
        lambda value: BLOCK_TABLES.accepts(value) and len(value) == groups,
    )


def list_of(kind: FieldType) -> FieldType:
    return FieldType(
        f"a list, each item {kind.description}",
        lambda value: isinstance(value, _LISTS) and all(map(kind.accepts, value)),
    )


def map_of(description: str, accepts: Callable[[Any], object]) -> FieldType:
    return FieldType(description, lambda value: isinstance(value, dict) and all(map(accepts, value.values())))


def complaint(name: str, value: object, expected: str) -> str:
    found = "missing" if value is None else reprlib.repr(value)
    return f"{name} in kv_transfer_params must be {expected}, and is {found}"


def drop_malformed(params: Params, fields: Fields) -> None:
    for name, kind in fields.items():
        if name in params and not kind.accepts(params[name]):
            del params[name]


def malformed(params: Params, fields: Fields) -> str | None:
    """What is wrong with the first of `fields` that is not as listed."""
    for name, kind in fields.items():
        if not kind.accepts(params[name]) if name in params else kind.is_required:
            return complaint(name, params.get(name), kind.description)
    return None
