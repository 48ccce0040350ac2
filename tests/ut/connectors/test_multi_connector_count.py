import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.worker.multi_connector_count import multi_connector


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((2,), 2), ((1, 1), 1), ((None, None), None), ((1, None), None), ((None, 1), None)],
)
def test_the_count_is_the_childrens_unless_one_needs_every_rank(counts, expected):
    assert multi_connector(*counts).get_finished_count() == expected


def test_children_that_disagree_stop_start_up():
    with pytest.raises(ValueError, match="incompatible finished counts"):
        multi_connector(1, 2).get_finished_count()
