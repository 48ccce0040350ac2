"""Correct answers per second from a real prefill/decode pair whose prefill server is short of blocks.

Each contender is a pair of `vllm serve` processes on CPU with a tiny Llama, joined by Mooncake over
TCP. The prefill server has 24 blocks of 32 tokens. A round sends 64 prompts of 40 to 400 tokens, 16
at a time, for 8 tokens each. An answer is correct if it equals a single server's, and lost if it is
wrong, an error, or not there in 10 s; stock's rate depends on that limit. The pairs that do not hang
take turns, round by round, after one round of warm-up. Stock runs last and alone, since a hung pair
keeps its processors busy.

vLLM 0.27.1 has upstream's fix, whose counterpart is the `scheduler` area. With every patch on, each pull
is also checked and its peer watched, which 0.27.1 does not do. So small a model makes the share of that work
as large as it can be.
"""

import json
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.e2e import tiny_model
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, Single, ask_all
from tests.e2e.server import running

ROUNDS = 24
STOCK_ROUNDS = 2
STARVED = ("--num-gpu-blocks-override", 24, "--long-prefill-token-threshold", 64)
# A prompt is sent once for its expected answer, and must not be found in the cache afterwards.
UNCACHED = "--no-enable-prefix-caching"


@dataclass
class Contender:
    name: str
    servers: tuple
    correct: int = 0
    sent: int = 0
    seconds: float = 0

    def play(self, prompts, expected):
        client = Pair(*self.servers)
        start = time.monotonic()
        answers = ask_all(client.complete, prompts, timeout_s=10)
        self.seconds += time.monotonic() - start
        self.correct += sum(got.tokens == right.tokens for got, right in zip(answers, expected, strict=True))
        self.sent += len(prompts)

    @property
    def rate(self):
        return self.correct / self.seconds


def contender(name, model, *arguments, patches="0", program=None):
    logs = [model / f"{name} {role}.log" for role in ("prefill", "decode")]
    servers = (
        PrefillServer(model, *STARVED, *arguments, log=logs[0], patches=patches),
        DecodeServer(model, UNCACHED, *arguments, log=logs[1], patches=patches),
    )
    for server in servers:
        server.command[0] = program or server.command[0]
    return Contender(name, servers)


def main(model):
    stock = contender("stock 0.26.0", model)
    synchronous = contender("stock 0.26.0, --no-async-scheduling", model, "--no-async-scheduling")
    patched = contender("patched 0.26.0", model, patches="1")
    one_area = contender("patched 0.26.0, scheduler area alone", model, patches="scheduler")
    upstream = contender("stock 0.27.1", model, program=os.environ["VLLM_WITH_UPSTREAM_FIX"])
    sound = [synchronous, patched, one_area, upstream]
    warm_up, *rounds = [tiny_model.prompts(64, seed=seed) for seed in range(1 + ROUNDS)]

    with ExitStack() as pairs:
        for each in sound:
            pairs.enter_context(running(*each.servers))
        expected = [ask_all(Single(synchronous.servers[1]).complete, prompts) for prompts in rounds]
        for each in sound:
            ask_all(Pair(*each.servers).complete, warm_up)
        for index, prompts in enumerate(rounds):
            for each in sound if index % 2 else reversed(sound):
                each.play(prompts, expected[index])
    with running(*stock.servers):
        ask_all(Pair(*stock.servers).complete, warm_up[:8], concurrency=1)
        for index in range(STOCK_ROUNDS):
            stock.play(rounds[index], expected[index])

    rows = [
        {"name": c.name, "rate": c.rate, "lost": c.sent - c.correct, "sent": c.sent} for c in (stock, *sound)
    ]
    for row in rows:
        print("{name:38} {rate:5.1f} correct answers a second, {lost} of {sent} lost".format(**row))
    results = [
        {
            "name": "Answers per second, patched over 0.27.1",
            "ratio": patched.rate / upstream.rate,
            "target": 0.95,
        },
        {"name": "The same, scheduler area alone", "ratio": one_area.rate / upstream.rate, "target": None},
        {"name": "Share of requests answered, patched", "ratio": patched.correct / patched.sent, "target": 1},
    ]
    results[0]["contenders"] = rows
    print(json.dumps([{**result, "better": "higher"} for result in results]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(tiny_model.write(Path(folder)))
