"""A decode server with EAGLE's draft tokens, structured output, async scheduling and too small a pool."""

import asyncio
import json

import pytest

pytest.importorskip("vllm")

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, gather
from tests.e2e.server import FORK, INTERPRET_TRITON, running
from tests.e2e.workloads import pool

# With so few tokens to choose from, about half of the drafts are right.
TOKENS = [7, 8]
GRAMMAR = {"structured_outputs": {"regex": "(t7|t8)+"}}
ANSWER_TOKENS = 48


@pytest.fixture(params=["v1", "v2"])
def pair(request, model, device, logs, tmp_path):
    head = tiny_model.write_eagle_head(tmp_path, TOKENS)
    drafts = {"method": "eagle", "model": str(head), "num_speculative_tokens": 2}
    arguments = ("--async-scheduling", "--speculative-config", json.dumps(drafts), "--max-model-len", 128)
    arguments += ("--max-num-seqs", 8, "--max-num-batched-tokens", 256)
    env = {**FORK, "VLLM_USE_V2_MODEL_RUNNER": str(int(request.param == "v2"))}
    options = {"device": device, "env": env | (INTERPRET_TRITON if device == "cpu" else {})}
    name = f"drafts-{request.param}.log"
    with running(
        PrefillServer(model, *arguments, log=logs / f"prefill-{name}", **options),
        DecodeServer(model, *arguments, *pool(384, device), log=logs / f"decode-{name}", **options),
    ) as servers:
        yield Pair(*servers)


def test_under_preemption_answers_with_and_without_a_grammar_equal_a_single_servers(pair, expected):
    structured, free = tiny_model.prompts(6, 16, 60, seed=40), tiny_model.prompts(2, 16, 60, seed=41)
    options = {"max_tokens": ANSWER_TOKENS, "timeout_s": 240}

    async def ask():
        return await asyncio.gather(
            gather(pair.complete, structured, **options, **GRAMMAR), gather(pair.complete, free, **options)
        )

    structured_answers, free_answers = asyncio.run(ask())

    checks.assert_right(structured_answers, expected(structured, ANSWER_TOKENS, **GRAMMAR))
    checks.assert_right(free_answers, expected(free, ANSWER_TOKENS))
    checks.assert_alive_and_drained(*pair.servers)
    assert checks.preemptions(pair.decode) > 0
    assert checks.loaded_tokens(pair.decode) >= sum(map(len, structured + free))
    drafted, accepted = (
        pair.decode.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
    )
    assert 0 < accepted < drafted
