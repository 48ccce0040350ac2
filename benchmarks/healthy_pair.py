"""What the patches cost a NIXL pair that has no fault.

A stock and a patched pair of `vllm serve` processes run on CPU with a tiny Llama and ample blocks, joined by
NIXL over TCP. A round sends each pair the same 32 prompts of 40 to 400 tokens, 16 at a time, for 8 tokens
each. The pairs take turns at going first, after a round of warm-up. The result is the median of the rounds'
ratios. So small a model leaves the patches' share of a step as large as it can be. Two starts of the same
servers can differ by a few percent.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.e2e import checks, tiny_model
from tests.e2e.pair import NixlPair, NixlServer, ask_all
from tests.e2e.server import FORK, running

ROUNDS = 60
PROMPTS = 32


def pair_of(model, patches):
    roles = ("kv_producer", "kv_consumer")
    return NixlPair(
        *(
            NixlServer(model, role, patches=patches, env=FORK, log=model / f"{role}{patches}")
            for role in roles
        )
    )


def play(pair, prompts):
    start = time.monotonic()
    answers = [answer.tokens for answer in ask_all(pair.complete, prompts)]
    return answers, len(prompts) / (time.monotonic() - start)


def main(model):
    stock, patched = pairs = pair_of(model, "0"), pair_of(model, "1")
    rates = []
    with running(*stock.servers, *patched.servers):
        for seed in range(1 + ROUNDS):
            prompts = tiny_model.prompts(PROMPTS, seed=seed)
            played = {pair: play(pair, prompts) for pair in (pairs if seed % 2 else reversed(pairs))}
            assert played[stock][0] == played[patched][0] and all(played[stock][0]), "the answers differ"
            rates.append((played[stock][1], played[patched][1]))
        assert checks.loaded_tokens(stock.decode) == checks.loaded_tokens(patched.decode) > 0

    ratios = sorted(ours / theirs for theirs, ours in rates[1:])
    theirs, ours = (statistics.median(each) for each in zip(*rates[1:], strict=True))
    note = (
        f"Stock gave {theirs:.1f} answers a second and the patched pair {ours:.1f}. "
        f"The rounds' ratios went from {ratios[0]:.2f} to {ratios[-1]:.2f}."
    )
    print(note)
    result = {"name": "Answers per second, healthy NIXL pair, patched over stock", "note": note}
    print(json.dumps([{**result, "ratio": statistics.median(ratios), "target": 0.95, "better": "higher"}]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(tiny_model.write(Path(folder)))
