import pytest
from hypothesis import given
from hypothesis import strategies as st

from kv_patches.omni.standalone.codes import MAX_CODES, as_frames, flatten


def test_frames_are_flattened_one_codebook_after_another():
    assert flatten([[1, 2], [3, 4]]) == [1, 3, 2, 4]
    assert flatten([[1, 2, 3]]) == flatten([[1], [2], [3]]) == flatten([1, 2, 3]) == [1, 2, 3]
    assert as_frames([1, 3, 5, 2, 4, 6], 2) == [[1, 2], [3, 4], [5, 6]]


@given(st.lists(st.integers(0, 4095), min_size=1), st.integers(1, 16))
def test_what_one_stage_sends_is_what_the_next_reads(flat, codebooks):
    assert flatten(as_frames(flat, codebooks)) == flat


@pytest.mark.parametrize(
    ("codes", "cause"),
    [
        ([], "empty"),
        ([[]], "empty"),
        ([[], []], "empty"),
        ([[1, 2], [3]], "ragged"),
        ([[], [1]], "ragged"),
        ([[1], 2], "ragged"),
        ([1, -1], "negative"),
        ([[1, True]], "not bool"),
        ([1.0], "not float"),
        (["1"], "not str"),
        ([None], "not NoneType"),
        ([[[1]]], "not list"),
        ("12", "list"),
        (None, "list"),
    ],
)
def test_what_is_not_codes_is_refused_with_the_cause(codes, cause):
    with pytest.raises(ValueError, match=cause):
        flatten(codes)


def test_the_limit_counts_every_codebook():
    assert len(flatten([0] * MAX_CODES)) == MAX_CODES
    with pytest.raises(ValueError, match="2,097,152"):
        flatten([[0] * 1024] * 2049)
