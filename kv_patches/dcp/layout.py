"""Where KV lives. Everything that the planner decides follows from these rules.

- A server's ranks listen on consecutive ports, in the order PP, PCP, TP. Each DP replica has its own run.
- A rank's DCP shard is `(tp_rank * pcp + pcp_rank) % dcp`. From vLLM 0.34, a group that spans TP and PCP
  is numbered along TP first, as its ports are.
- Attention: token t is in block g = t // block_size, on shard g % dcp, at row `table[g // dcp]`.
- The indexer is whole on every rank, at row `table[g // dcp] * dcp + g % dcp`.
- A rank's first KV head is `tp_rank * heads // tp`. Ranks with the same heads and shard are replicas.
- Mamba and KDA state is split over TP alone.
- Each PP stage has its own layers, laid out like every other stage's.
"""

import math
from enum import Enum
from typing import NamedTuple

MAX_STAGE_RANKS = 256
MAX_PERIOD = 1 << 16
"""The limit of `Pair.period`, in kernel blocks. Real layouts stay below a thousand."""


class Unservable(ValueError):
    """The transfer cannot be made. The message is the reason, in an operator's words."""


class Layout(NamedTuple):
    """One DP replica of a server."""

    tp: int = 1
    dcp: int = 1
    pp: int = 1
    pcp: int = 1
    block_size: int = 128
    along_tp: bool = False

    @property
    def stage_size(self) -> int:
        return self.tp * self.pcp

    @property
    def size(self) -> int:
        return self.tp * self.pcp * self.pp

    def shard(self, rank: int) -> int:
        """The DCP rank of a rank, which is given by its offset from the replica's first port."""
        pcp_rank, tp_rank = divmod(rank % self.stage_size, self.tp)
        if self.along_tp and (width := self.dcp // self.pcp):
            return pcp_rank * width + tp_rank % width
        return (tp_rank * self.pcp + pcp_rank) % self.dcp

    def heads(self, rank: int, total: int) -> range:
        """A rank's KV heads, of the model's `total`."""
        first = rank % self.tp * total // self.tp
        return range(first, first + max(1, total // self.tp))

    def first_port(self, kv_port: int, dp_rank: int) -> int:
        return kv_port + dp_rank * self.size

    def __str__(self) -> str:
        sizes = {"DCP": self.dcp, "PP": self.pp, "PCP": self.pcp}
        return "/".join([f"TP{self.tp}", *(f"{name}{size}" for name, size in sizes.items() if size != 1)])


class Kind(str, Enum):
    ATTENTION = "attention"
    """MLA or GQA, sharded by DCP."""
    UNSHARDED = "unsharded attention"
    """Attention that DCP leaves whole, such as a draft model's."""
    INDEXER = "indexer"
    STATE = "state"


class Group(NamedTuple):
    """Layers that are transferred alike."""

    kind: Kind
    heads: int = 1
    """KV heads in the whole model. MLA and the indexer have one."""
    kernel_size: int = 128
    """Tokens in one row of the cache tensor, the same on both sides. A block is one row or several."""
    table: int = 0
    """Which of a request's block tables it uses."""

    def shards(self, side: Layout) -> int:
        return side.dcp if self.kind is Kind.ATTENTION else 1

    def rows_per_entry(self, side: Layout) -> int:
        """How many rows of a rank's tensor one entry of the block table stands for."""
        return side.block_size // self.kernel_size * (side.dcp if self.kind is Kind.INDEXER else 1)

    def tokens_per_entry(self, side: Layout) -> int:
        return side.block_size * (1 if self.kind is Kind.UNSHARDED else side.dcp)


class Pair(NamedTuple):
    prefill: Layout
    decode: Layout
    groups: tuple[Group, ...]

    def period(self, group: Group) -> int:
        """After how many kernel blocks both sides' placement repeats."""
        spans = group.tokens_per_entry(self.prefill), group.tokens_per_entry(self.decode)
        return math.lcm(*spans) // group.kernel_size

    def check(self) -> None:
        """Raises `Unservable` unless each decode rank can be filled with whole rows of prefill ranks."""
        sides = {"prefill": self.prefill, "decode": self.decode}
        for name, side in sides.items():
            _check_side(name, side)
        if self.decode.pp > 1 or self.decode.pcp > 1:
            raise Unservable("the decode side cannot have PP or PCP")
        for group in self.groups:
            if group.kind is not Kind.STATE:
                for name, side in sides.items():
                    _check_group(name, side, group)
                self._check_rows(group)
            elif self.prefill.tp % self.decode.tp:
                raise Unservable(
                    f"Mamba state needs the prefill TP ({self.prefill.tp}) to be a multiple of "
                    f"the decode TP ({self.decode.tp})"
                )

    def _check_rows(self, group: Group) -> None:
        sent, wanted = (max(1, group.heads // side.tp) for side in (self.prefill, self.decode))
        if wanted % sent:
            raise Unservable(
                f"a decode rank's {wanted} KV heads cannot be made of whole prefill ranks, which have {sent}"
            )
        if self.period(group) > MAX_PERIOD:
            raise Unservable(
                f"block sizes {self.prefill.block_size} and {self.decode.block_size} line up only after "
                f"more than {MAX_PERIOD} kernel blocks"
            )


def _check_side(name: str, side: Layout) -> None:
    if min(side.tp, side.dcp, side.pp, side.pcp, side.block_size) < 1:
        raise Unservable(f"the {name} side's sizes must be positive, and are {side!r}")
    if side.stage_size > MAX_STAGE_RANKS:
        raise Unservable(f"the {name} side's TP x PCP is over the limit of {MAX_STAGE_RANKS}")
    if side.stage_size % side.dcp:
        ranks = f"TP ({side.tp})" if side.pcp == 1 else f"TP x PCP ({side.stage_size})"
        raise Unservable(f"the {name} DCP ({side.dcp}) does not divide its {ranks}")
    if side.pp > 1 and side.pcp > 1:
        raise Unservable(f"the {name} side cannot have both PP and PCP")


def _check_group(name: str, side: Layout, group: Group) -> None:
    if group.heads % side.tp and side.tp % group.heads:
        raise Unservable(f"{group.heads} KV heads cannot be spread evenly over the {name} TP ({side.tp})")
    replicas = max(1, side.tp // group.heads) * side.pcp
    if replicas % group.shards(side):
        raise Unservable(
            f"the {name} DCP ({side.dcp}) does not divide the number of ranks that share a KV head "
            f"({replicas}, with {group.heads} heads on {side})"
        )
    if side.block_size % group.kernel_size:
        raise Unservable(
            f"the {name} block size ({side.block_size}) is not a multiple of "
            f"the kernel block size ({group.kernel_size})"
        )
