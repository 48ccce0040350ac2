"""The checksum of KV blocks, in plain torch.

One head's row of one token is read as 8-byte pieces, with V's after K's. A block's sum, modulo 2^64, is

    the sum of  piece * (2 * (token * pieces_per_row + index) + 1) * (2 * (layer * 65536 + head) + 1)

This is the arithmetic of vLLM 0.36. `token`, `layer` and `head` count across all ranks, and a slot past the
prompt weighs 0, so the sums of ranks and of blocks add up to the same total under every layout. The weights
are odd, so a change to any one piece changes the sum.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

HEADS_PER_LAYER = 1 << 16
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}
_SLICE_BYTES = {"cpu": 1 << 23, "accelerator": 1 << 25}
"""The engine has not set this memory aside. On a CPU, a slice that fits the cache is also the fastest."""


class CachePart(NamedTuple):
    """One tensor of a layer's cache: its keys, its values, or both."""

    pages: torch.Tensor
    """With any strides: the blocks, the kernel's blocks in each, the heads, the tokens, and a row."""
    first_head: int
    """`layer * HEADS_PER_LAYER + head`, for its first head."""
    start: int
    """The bytes of a head's row that come before this part."""
    row_bytes: int
    """The bytes of a head's row in all parts."""
    tokens: tuple[int, ...]
    """The token in each slot of a block, counted from the block's first. Under DCP a rank has only some."""
    order: torch.Tensor | None = None
    """If a kernel's block is not laid out as its shape says: where in it each element really is."""

    @property
    def piece_bytes(self) -> int:
        """8, unless the row has no whole number of such pieces."""
        return math.gcd(8, self.start, self.row_bytes, self.pages.shape[-1] * self.pages.element_size())

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for the parts that one `Stack` can sum."""
        return self.pages.shape, self.pages.stride(), self.pages.dtype, *self[2:5], id(self.order)


def as_integers(tensor: torch.Tensor, widest: int = 8) -> torch.Tensor:
    """The same bytes, as the widest integers that its rows and its strides allow."""
    size = tensor.element_size()
    steps = (tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1])
    width = math.gcd(widest, *(step * size for step in steps)) if tensor.stride(-1) == 1 else size
    return tensor.view(_INTEGERS[width])


def to_device(values: object, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned would wait for all the work that the device has been given."""
    tensor = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Stack:
    """Sums parts of one form, from any number of layers.

    A piece's weight is a term for its token plus a term for its index. So the gathered bytes are only added
    up, once along each of those axes, and the weights are applied to the two small results.
    """

    def __init__(self, parts: Sequence[CachePart]) -> None:
        self._part = part = parts[0]
        self.device, (_, kernel_blocks, heads, _, row) = part.pages.device, part.pages.shape
        # A gather is fastest with wide elements, and with the axes in the order that they have in memory.
        in_memory = sorted((1, 2, 3), key=lambda axis: -part.pages.stride(axis))
        axes = (0, *(in_memory if part.order is None else (1, 2, 3)), 4)
        width = min(as_integers(each.pages).element_size() for each in parts)
        width = width if part.order is None else part.pages.element_size()
        self._sources = [as_integers(each.pages, width).permute(axes) for each in parts]
        # What is gathered has the layers as its first axis.
        self._token_axes = 1 + axes.index(1), 1 + axes.index(3)
        self._tokens = to_device(part.tokens, self.device).view(1, kernel_blocks, 1, -1, 1).permute(axes)
        numbers = to_device([range(each.first_head, each.first_head + heads) for each in parts], self.device)
        self._head_weights = (2 * numbers + 1).view(-1, 1, heads, 1, 1).permute(axes).unsqueeze(1)
        first, end = (
            each // part.piece_bytes for each in (part.start, part.start + row * part.pages.itemsize)
        )
        self._piece_weights = 2 * to_device(range(first, end), self.device) + 1

    def sum(self, blocks: torch.Tensor, whole: int) -> torch.Tensor:
        """One sum for each column of `blocks`: a block's id, its first token, and the length of its prompt.

        The first `whole` of them have no slot past the prompt. It waits for nothing on the device.
        """
        source = self._sources[0]
        page_bytes = source[0].nbytes * 8 // self._part.piece_bytes
        room = max(1, _SLICE_BYTES["cpu" if self.device.type == "cpu" else "accelerator"] // page_bytes)
        at_once = min(blocks.shape[1], room)
        buffer = source.new_empty(min(len(self._sources), room // at_once), at_once * source[0].numel())
        slices = enumerate(blocks.split(at_once, 1))
        return torch.cat([self._sum(some, max(0, whole - at * at_once), buffer) for at, some in slices])

    def _sum(self, blocks: torch.Tensor, whole: int, buffer: torch.Tensor) -> torch.Tensor:
        ids, (starts, ends) = blocks[0], blocks[1:].view(2, -1, 1, 1, 1, 1)
        page, slots = self._sources[0][0], starts + self._tokens
        gathered = buffer[:, : len(ids) * page.numel()].view(len(buffer), len(ids), *page.shape)
        places, in_prompt = gathered.unbind(), slots[whole:] < ends[whole:]
        totals: list[torch.Tensor] = []
        for first in range(0, len(self._sources), len(buffer)):
            sources = self._sources[first : first + len(buffer)]
            for each, place in zip(sources, places, strict=False):
                torch.index_select(each, 0, ids, out=place)
            pieces = self._pieces(gathered[: len(sources)])
            if whole < len(ids):
                pieces[:, whole:].mul_(in_prompt)
            heads = self._head_weights[first : first + len(sources)]
            added = pieces.sum(-1, keepdim=True), pieces.sum(self._token_axes, keepdim=True)
            for total, each in zip(totals, added, strict=False):
                total[: len(sources)].addcmul_(each, heads)
            totals = totals or [each.mul_(heads) for each in added]
        weights = slots * (2 * self._part.row_bytes // self._part.piece_bytes), self._piece_weights
        return torch.add(
            *(total.mul_(each).sum((0, 2, 3, 4, 5)) for total, each in zip(totals, weights, strict=True))
        )

    def _pieces(self, gathered: torch.Tensor) -> torch.Tensor:
        if self._part.order is not None:
            gathered = gathered.flatten(3).index_select(3, self._part.order).view(gathered.shape)
        return gathered.view(_INTEGERS[self._part.piece_bytes]).long()


def wraps_around(device: torch.device) -> bool:
    """Whether the device multiplies and adds 64-bit integers modulo 2^64. An NPU may not."""
    pieces = [[-(3**39) + 7**index for index in range(row, row + 4)] for row in (0, 9)]
    pages = to_device(pieces, device).view(1, 1, 1, 2, 4)
    stack = Stack([CachePart(pages, 9 * HEADS_PER_LAYER, 0, 32, (0, 1))])
    found = stack.sum(to_device([[0], [70_000], [1 << 20]], device), 0).item()
    weighted = (each * (2 * at + 1) for at, each in enumerate(pieces[0] + pieces[1], 70_000 * 4))
    return (sum(weighted) * (18 * HEADS_PER_LAYER + 1) - int(found)) % 2**64 == 0


class BlockRun(NamedTuple):
    """Consecutive blocks of one request."""

    ids: Sequence[int]
    first_token: int
    span: int
    """The tokens in a block, on all DCP ranks together."""
    prompt_tokens: int


def start(stacks: Sequence[Stack], runs: Sequence[BlockRun]) -> Callable[[], list[bytes]]:
    """Gives the device the work. What it returns waits for the result: for each run, 8 bytes a block."""
    columns = np.concatenate(
        [
            (np.array(ids), first + span * np.arange(len(ids)), np.full(len(ids), tokens))
            for ids, first, span, tokens in runs
        ],
        axis=1,
    )
    is_cut = columns[1] + max(run.span for run in runs) > columns[2]
    order, device = np.argsort(is_cut, kind="stable"), stacks[0].device
    blocks, whole = to_device(columns[:, order], device), len(order) - int(is_cut.sum())
    totals = functools.reduce(torch.add, (each.sum(blocks, whole) for each in stacks))
    totals = totals.to("cpu", non_blocking=True)
    done = torch.get_device_module(device).Event()
    done.record()

    def wait() -> list[bytes]:
        done.synchronize()
        ends = np.cumsum([len(run.ids) for run in runs])
        return [each.tobytes() for each in np.split(totals.numpy()[np.argsort(order)], ends[:-1])]

    return wait
