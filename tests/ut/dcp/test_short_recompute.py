import itertools

import pytest

pytest.importorskip("vllm_ascend")

from kv_patches.verify.harness.dcp.builders import (
    BUILDERS,
    LAST_TOKEN,
    LONG,
    ONE_OF_MANY,
    WHOLE_PROMPT,
    count_decodes,
)
from kv_patches.verify.harness.dcp.caches import ONE_CACHE_GROUP
from tests.ut.simulation.stock_limits import before

each_builder = pytest.mark.parametrize("builder", BUILDERS)


@each_builder
def test_a_recomputed_last_token_is_a_decode_and_a_longer_chunk_is_not(builder):
    assert count_decodes(builder, [LAST_TOKEN, LAST_TOKEN, LONG]).builder == 2


@each_builder
@pytest.mark.parametrize(
    "server", [{"recompute": False}, {"role": "kv_producer"}, {"role": "kv_both"}], ids=str
)
@pytest.mark.skipif(ONE_CACHE_GROUP, reason="0.18 takes every short chunk for a decode")
def test_on_other_servers_a_last_prompt_token_stays_a_prefill(builder, server):
    assert count_decodes(builder, [LAST_TOKEN], **server).builder == 0


@pytest.mark.patch("dcp.short-recompute")
@each_builder
@pytest.mark.parametrize("recompute", [True, False])
def test_the_runner_and_the_builder_split_every_step_alike(builder, recompute):
    # In the order that the runner gives a batch.
    chunks = [ONE_OF_MANY, LAST_TOKEN, LONG, WHOLE_PROMPT]
    for step in (step for size in range(1, 5) for step in itertools.combinations(chunks, size)):
        counts = count_decodes(builder, list(step), recompute=recompute)
        assert counts.runner == counts.builder, step


@pytest.mark.patch("dcp.short-recompute")
@pytest.mark.skipif(before("0.27") or not before("0.28"), reason="only 0.27.1 has no config to ask")
def test_other_callers_of_the_split_get_the_stock_answer():
    from vllm_ascend.attention import utils

    assert count_decodes("SFA", [LAST_TOKEN]).builder == 1
    assert not utils.is_pd_decode_recompute_scheduler_enabled()
