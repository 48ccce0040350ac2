"""Prompts for blocks of 128 tokens, which DCP 2 deals out to its two ranks in turn."""

from tests.e2e import tiny_model

# They end on either rank, and before, at and after the end of a block.
LENGTHS = (2, 40, 124, 128, 129, 200, 255, 256, 257, 300, 384, 385, 513, 700)
AT_BLOCK_EDGES = [tiny_model.prompts(1, length, length, seed=length)[0] for length in LENGTHS]


def continued(prompts):
    """Each with a new end, so that a server which has seen it has a part of its blocks."""
    ends = tiny_model.prompts(len(prompts), 1, 200)
    return [prompt + end for prompt, end in zip(prompts, ends, strict=True)]
