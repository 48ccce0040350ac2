"""Codec tokens, as they travel inline.

On the wire they are frames, each with one code for each codebook. A vocoder reads them flat, one
codebook after another: [[1, 2], [3, 4]] is 1, 3, 2, 4.
"""

from itertools import chain

MAX_CODES = 2 * 1024**2
TOO_MANY = f"there are more than {MAX_CODES:,} codes"


def flatten(codes: object) -> list[int]:
    """Takes frames or a flat list, and raises ValueError for anything that is not codes."""
    if not isinstance(codes, list):
        raise ValueError("codes must be a list of frames, or a flat list of integers")
    if list in (kinds := set(map(type, codes))):
        if kinds != {list} or len(set(map(len, codes))) > 1:
            raise ValueError("the codes are ragged: every frame must be a list of the same length")
        width, by_frame = len(codes[0]), list(chain.from_iterable(codes))
    else:
        width, by_frame = 1, codes
    if not by_frame:
        raise ValueError("the codes are empty")
    if len(by_frame) > MAX_CODES:
        raise ValueError(TOO_MANY)
    if others := set(map(type, by_frame)) - {int}:
        raise ValueError(f"codes must be integers, not {min(kind.__name__ for kind in others)}")
    if min(by_frame) < 0:
        raise ValueError("codes must not be negative")
    return list(chain.from_iterable(by_frame[codebook::width] for codebook in range(width)))


def as_frames(flat: list[int], codebooks: int) -> list[list[int]]:
    """The frames that `flatten` turns into `flat`."""
    count = len(flat) if len(flat) % codebooks else len(flat) // codebooks
    return [flat[frame::count] for frame in range(count)]
