"""Finds out where a layer's cache keeps each token and head, in plain torch.

A cache's shape can be false. The CPU backend and `ROCM_ATTN` transpose the keys within a page. So the
backend writes marked values into the null block, which shows where they land. A page that cannot be asked
is taken by its shape, and its kind says so: it is compared only with pages of the very same form.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kv_patches.transfer.checksum.sums import CachePart, as_integers


class Share(NamedTuple):
    """Which of a block's tokens a rank has, if DCP splits the block."""

    rank: int
    size: int
    interleave: int

    def token(self, slot: int) -> int:
        turn, offset = divmod(slot, self.interleave)
        return (turn * self.size + self.rank) * self.interleave + offset


class UnknownPages(Exception):
    """A cache whose pages do not have a row for each token."""


def attention_parts(cache: Any, blocks: int, span: int, share: Share) -> list[CachePart]:
    """A layer's tensors, numbered as the first heads of layer 0. `span` is the tokens of a whole block."""
    views = [_by_head(tensor, blocks, span, share, is_fused) for tensor, is_fused in _tensors(cache, blocks)]
    widths = [view.shape[-1] * view.element_size() for view in views]
    if len({view.shape[1:4] for view in views}) != 1:
        raise UnknownPages(f"its tensors have the shapes {[tuple(view.shape) for view in views]}")
    slots = range(views[0].shape[1] * views[0].shape[3])
    tokens = tuple(slots if len(slots) == span else map(share.token, slots))
    return [CachePart(view, 0, sum(widths[:at]), sum(widths), tokens) for at, view in enumerate(views)]


def state_parts(states: Sequence[torch.Tensor], blocks: int) -> list[CachePart]:
    """A Mamba layer's states. Each is one head's row of one token."""
    parts = []
    for index, state in enumerate(states):
        in_memory = sorted(range(1, state.dim()), key=lambda axis: -state.stride(axis))
        row = state[:blocks].permute(0, *in_memory).view(blocks, 1, 1, 1, -1)
        parts.append(CachePart(row, index, 0, row[0].nbytes, (0,)))
    return parts


def _tensors(cache: Any, blocks: int) -> list[tuple[torch.Tensor, bool]]:
    """Each with whether it is the layer's only one. Keys and values may also be two halves of one."""
    if isinstance(cache, list | tuple):
        return [(each, False) for each in cache if each is not None and each.numel()]
    if cache.dim() == 5 and 2 in cache.shape[:2]:
        return [(each, False) for each in cache.unbind(0 if len(cache) == 2 < blocks else 1)]
    return [(cache, True)]


def _by_head(tensor: torch.Tensor, blocks: int, span: int, share: Share, is_fused: bool) -> torch.Tensor:
    """As `CachePart.pages` has it. If the sizes leave a choice, a fused tensor has its heads first."""
    kernel_blocks = len(tensor) // blocks
    pages = tensor.unsqueeze(1) if tensor.dim() == 3 else tensor
    if pages.dim() == 4 and kernel_blocks:
        pages = pages[: blocks * kernel_blocks].unflatten(0, (blocks, kernel_blocks))
        choices = (pages, pages.transpose(2, 3))
        for slots in (span // share.size, span):
            for each in choices if is_fused else reversed(choices):
                if kernel_blocks * each.shape[3] == slots:
                    return each
    raise UnknownPages(
        f"a tensor of shape {tuple(tensor.shape)} does not have {blocks} blocks of {span} tokens"
    )


def true_orders(
    parts: Sequence[CachePart], write: Callable[[torch.Tensor], object]
) -> list[torch.Tensor | None] | None:
    """Each part's `CachePart.order`. None if the backend stores anything but the elements that it is given.

    `write` stores a tensor of tokens, heads and rows in the first slots of the null block. Each round marks
    the elements whose number has one bit set. A mark need only be other than zero, so it survives FP8.
    """
    pages = [as_integers(part.pages, part.pages.element_size())[0, 0] for part in parts]
    widths = [page.shape[-1] for page in pages]
    shape = (*pages[0].shape[:2], sum(widths))
    numbers = torch.arange(1, math.prod(shape) + 1, device=pages[0].device).view(shape)
    found = [torch.zeros_like(page, dtype=torch.int64) for page in pages]
    before = [page.clone() for page in pages]
    try:
        for bit in range(numbers.numel().bit_length()):
            for page in pages:
                page.zero_()
            write((numbers // (1 << bit) % 2).transpose(0, 1))
            for page, total in zip(pages, found, strict=True):
                total += (page != 0) * (1 << bit)
    finally:
        for page, content in zip(pages, before, strict=True):
            page.copy_(content)
    orders: list[torch.Tensor | None] = []
    for total, expected in zip(found, numbers.split(widths, -1), strict=True):
        landed, order = total.cpu().flatten().sort()
        if not torch.equal(landed, expected.cpu().flatten()):
            return None
        orders.append(None if torch.equal(total, expected) else order.to(total.device))
    return orders
