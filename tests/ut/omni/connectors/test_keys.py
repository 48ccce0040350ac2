import pytest
from hypothesis import given
from hypothesis import strategies as st

from kv_patches.omni.connectors.keys import owner, split_pool_key

numbers = st.integers(0, 12)
# Ids that look like one another's keys, short of ending in a whole chunk suffix.
ids = st.builds("{}{}".format, st.text("a01_@.\n", max_size=8), st.sampled_from(["a", "a_0", "a_1", "a0"]))


@given(ids, numbers, numbers, numbers)
def test_each_key_that_the_engine_makes_belongs_to_its_request(request_id, stage, n, m):
    edge = (str(stage), str(stage + 1))
    for key in (
        request_id,
        f"{request_id}_{stage}_{n}",
        f"{request_id}_{stage}_0_{n}_{m}",
        f"omni_{stage}_to_{stage + 1}_kv_cache_{request_id}",
    ):
        assert owner(key, *edge) == request_id
        assert split_pool_key(f"{key}@{edge[0]}_{edge[1]}") == (key, request_id)


@pytest.mark.parametrize("key", ["req_stage_0_0_1_0", "req_0_3", "omni_stage_0_to_stage_1_kv_cache_req"])
def test_stages_may_have_names(key):
    assert split_pool_key(f"{key}@stage_0_stage_1") == (key, "req")


def test_a_suffix_of_another_stage_is_part_of_the_id():
    assert owner("req_1_2", "0", "1") == "req_1_2"
