import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.verify.harness.dcp.builders import BUILDERS, count_decodes
from kv_patches.verify.harness.dcp.caches import ONE_CACHE_GROUP

each_builder = pytest.mark.parametrize("builder", BUILDERS)


@each_builder
def test_a_recomputed_last_token_is_a_decode_and_a_longer_chunk_is_not(builder):
    assert count_decodes(builder, [1, 1, 5]) == 2


@each_builder
@pytest.mark.parametrize(
    "server", [{"recompute": False}, {"role": "kv_producer"}, {"role": "kv_both"}], ids=str
)
@pytest.mark.skipif(ONE_CACHE_GROUP, reason="0.18 takes every short chunk for a decode")
def test_on_other_servers_a_last_prompt_token_stays_a_prefill(builder, server):
    assert count_decodes(builder, [1], **server) == 0


@pytest.mark.patch("dcp.short-recompute")
def test_other_callers_of_the_split_get_the_stock_answer():
    from vllm_ascend.attention import utils

    assert count_decodes("SFA", [1]) == 1
    assert not utils.is_pd_decode_recompute_scheduler_enabled()
