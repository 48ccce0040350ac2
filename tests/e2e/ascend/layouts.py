"""Asks a pair whose sides shard KV in some way, and says how it answers."""

from enum import Enum

from tests.e2e.ascend.prompts import AT_BLOCK_EDGES, continued
from tests.e2e.ascend.servers import Layout
from tests.e2e.checks import assert_alive_and_drained, assert_right, loaded_tokens
from tests.e2e.pair import ask_all
from tests.e2e.server import running

TP1, TP2, DCP2 = Layout(), Layout(tp=2), Layout(tp=2, dcp=2)
# In the second round, both servers have the start of the longer prompts in their prefix caches.
ROUNDS = AT_BLOCK_EDGES, continued(AT_BLOCK_EDGES)
PROMPTS = [prompt for prompts in ROUNDS for prompt in prompts]


class Outcome(Enum):
    RIGHT = "every answer is right"
    WRONG = "some answer has wrong tokens, with status 200"
    FAILS = "some request fails or hangs"
    DIES = "the decode server dies"


def _answers(pair):
    return [answer for prompts in ROUNDS for answer in ask_all(pair.complete, prompts, timeout_s=120)]


def assert_loads_and_answers_rightly(pair, expected):
    with running(*pair.servers):
        assert_right(_answers(pair), expected)
        # A decode server that computed a prompt itself would answer rightly too.
        cached = pair.decode.metric("vllm:prefix_cache_hits_total")
        assert cached > 0
        assert loaded_tokens(pair.decode) + cached == sum(map(len, PROMPTS))
        assert_alive_and_drained(*pair.servers)


def outcome(pair, expected):
    with running(*pair.servers):
        tokens = [answer.tokens for answer in _answers(pair)]
        if not pair.decode.is_ready():
            return Outcome.DIES
    wrong = sum(answer not in (None, right) for answer, right in zip(tokens, expected, strict=True))
    print(f"Of {len(tokens)} answers, {wrong} are wrong and {tokens.count(None)} are missing.")
    if wrong:
        return Outcome.WRONG
    return Outcome.FAILS if None in tokens else Outcome.RIGHT
