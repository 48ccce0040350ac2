"""A stock vllm-ascend server on the test platform computes what Transformers does with the same weights."""

import pytest

from tests.e2e.ascend.prompts import AT_BLOCK_EDGES, continued
from tests.e2e.ascend.servers import AscendServer, Layout, case
from tests.e2e.pair import Single, ask_all
from tests.e2e.server import running

TOLERANCE = {"cpu": 2e-3, "npu": 0.3}


def log_probabilities(reference, prompt, answer):
    """Of every token, at each position of the answer. It is one forward pass, with no cache."""
    import torch

    with torch.inference_mode():
        logits = reference(torch.tensor([[*prompt, *answer[:-1]]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1).tolist()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        case("gqa", Layout()),
        case("gqa", Layout(tp=2)),
        case("gqa1", Layout(tp=2, dcp=2)),
        case("mla", Layout()),
        case("mla", Layout(tp=2)),
        case("mla", Layout(tp=2, dcp=2)),
    ],
)
def test_a_server_equals_an_independent_forward_pass(name, layout, model_named, device, logs):
    from transformers import AutoModelForCausalLM

    model, log = model_named(name), logs / f"alone-{name}-{layout}.log"
    with running(AscendServer(model, layout=layout, log=log, patches="0", device=device)) as [server]:
        # The long prompts take several chunks, and the second round hits the prefix cache.
        answered = [
            (prompt, answer)
            for prompts in (AT_BLOCK_EDGES, continued(AT_BLOCK_EDGES))
            for prompt, answer in zip(
                prompts, ask_all(Single(server).complete, prompts, logprobs=0), strict=True
            )
        ]
        assert server.metric("vllm:prefix_cache_hits_total") > 0
    reference = AutoModelForCausalLM.from_pretrained(model).float()
    for prompt, answer in answered:
        assert answer.tokens, answer
        rows = log_probabilities(reference, prompt, answer.tokens)
        chosen = [row[token] for row, token in zip(rows, answer.tokens, strict=True)]
        reported = answer.body["choices"][0]["logprobs"]["token_logprobs"]
        assert reported == pytest.approx(chosen, abs=TOLERANCE[device])
        assert chosen == pytest.approx(list(map(max, rows)), abs=TOLERANCE[device])
