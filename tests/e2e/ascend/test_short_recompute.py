"""A decode server with DCP and the recompute scheduler computes chunks of one token, stock beside patched."""

import pytest

from tests.e2e import tiny_model
from tests.e2e.ascend.layouts import DCP2, PROMPTS, Outcome, assert_loads_and_answers_rightly, outcome
from tests.e2e.ascend.servers import RELEASE
from tests.e2e.pair import Single, ask_all
from tests.e2e.server import running

pytestmark = [pytest.mark.patch("dcp.short-recompute"), pytest.mark.devices(DCP2.ranks)]
RECOMPUTE_SCHEDULER = ("--additional-config", '{"recompute_scheduler_enable": true}')
# On this release, the builder for GQA takes every chunk of a prompt for a prefill.
GQA_ONLY_PREFILLS = RELEASE == (0, 27)


@pytest.mark.parametrize("name", ["gqa1", "mla"])
def test_a_patched_pair_recomputes_the_last_token_rightly(name, pair_of, expected):
    pair = pair_of(name, DCP2, DCP2, decode_arguments=RECOMPUTE_SCHEDULER)
    assert_loads_and_answers_rightly(pair, expected(PROMPTS, model=name))


@pytest.mark.skipif(not GQA_ONLY_PREFILLS, reason="this release takes a recomputed last token for a decode")
@pytest.mark.parametrize("patches", ["0", "all,-dcp.short-recompute"])
def test_a_pair_without_the_patch_recomputes_it_wrongly(patches, pair_of, expected):
    pair = pair_of("gqa1", DCP2, DCP2, decode_arguments=RECOMPUTE_SCHEDULER, patches=patches)
    assert outcome(pair, expected(PROMPTS, model="gqa1")) is Outcome.WRONG


@pytest.mark.parametrize("patches", ["1", "0"], ids=["patched", "stock"])
@pytest.mark.parametrize("name", ["gqa1", "mla"])
def test_other_chunks_of_one_token_are_right_when_patched(name, patches, pair_of, expected):
    """A prompt of one token is such a chunk. So is what fits into a step beside a request that decodes."""
    prompts = [*tiny_model.prompts(3, 1, 1), *tiny_model.prompts(4, 3, 8)]
    small_steps = ("--max-num-batched-tokens", 2, "--max-num-seqs", 2)
    pair = pair_of(name, DCP2, DCP2, decode_arguments=(*RECOMPUTE_SCHEDULER, *small_steps), patches=patches)
    with running(pair.decode):
        tokens = [answer.tokens for answer in ask_all(Single(pair.decode).complete, prompts, timeout_s=120)]
    assert None not in tokens
    is_right = patches == "1" or (name == "gqa1" and GQA_ONLY_PREFILLS)
    assert (tokens == expected(prompts, model=name)) == is_right
