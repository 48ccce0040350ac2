"""What the scheduler asks of its ranks, what they answer, and what one server offers another."""

import base64
import functools
from typing import Annotated, Any, NamedTuple

Blocks = tuple[int, int, int, list[int]]
"""A cache group's index, the tokens in its blocks, the position of the first block to sum, and the ids."""
Order = tuple[int, str, int, list[Blocks]]
"""Its own number, a request's id, the tokens that the request has, and the blocks to sum.

These are plain tuples, since a worker may lack the package.
"""
Orders = tuple[list[Order], list[Order], dict[str, str]]
"""In a step's metadata: the orders for after its forward pass, those for after a load, and new offers."""

Holding = tuple[int, ...]
"""What a rank has of some layers: its PP stage, its share of their heads, and its share of their tokens.

Ranks with the same holding are replicas.
"""


class SummedBlocks(NamedTuple):
    """The blocks of one cache group that were summed."""

    group: int
    span: int
    first: int
    start: int
    """The first token that was loaded. A prefix hit can end within the first block."""


class RankSums(NamedTuple):
    """One rank's answer to one order."""

    rank: int
    stage: int
    kinds: dict[int, int | str]
    """By cache group: a digest of its layers and of what their pages hold, or why it has no sums."""
    sums: dict[tuple[int, Holding], bytes]
    """By cache group and holding: 8 bytes for each block."""
    offer: str | None
    """What came with the load, if the connector carries offers itself."""


class GroupOffer(NamedTuple):
    kind: int
    span: int
    """The tokens in a block. A Mamba state counts as one block that has them all."""
    first: int
    sums: list[bytes]
    """For each block from `first` on, 8 bytes. There are several strings where replicas differ."""


class Offer(NamedTuple):
    tokens: int
    dcp: int
    groups: list[GroupOffer]

    def text(self) -> str:
        import msgspec

        return base64.b64encode(msgspec.msgpack.encode(self)).decode()


MOST_CHOICES = 8
"""How many strings of sums a group's offer may have."""


def read_offer(text: object) -> Offer | None:
    """None if it is malformed. It comes from a client."""
    import msgspec

    try:
        tokens, dcp, groups = _decoder().decode(base64.b64decode(text, validate=True))  # type: ignore[arg-type]
    except (TypeError, ValueError, msgspec.MsgspecError):  # Up to msgspec 0.20, that is no `ValueError`.
        return None
    offer = Offer(tokens, dcp, [GroupOffer(*each) for each in groups])
    sizes = [{len(sums) for sums in each.sums} for each in offer.groups]
    return offer if all(len(each) == 1 and min(each) % 8 == 0 for each in sizes) else None


@functools.cache
def _decoder() -> Any:
    import msgspec

    count, size = (Annotated[int, msgspec.Meta(ge=least, le=1 << 31)] for least in (0, 1))
    sums = Annotated[list[bytes], msgspec.Meta(max_length=MOST_CHOICES)]
    groups = Annotated[list[tuple[int, size, count, sums]], msgspec.Meta(max_length=1024)]  # type: ignore[valid-type]
    return msgspec.msgpack.Decoder(tuple[size, size, groups])  # type: ignore[valid-type]
