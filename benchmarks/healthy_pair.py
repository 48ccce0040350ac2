"""What the patches cost a NIXL pair and a Mooncake pair that have no fault.

Pairs of `vllm serve` processes run on CPU with a tiny Llama and ample blocks, joined over TCP. For each
connector there is a stock pair, a patched pair, and a second stock pair as a control, whose ratio shows the
noise. The checked pair is a patched one with `kv_checksum` set to `enforce`.

A round sends each pair the same 32 prompts of 40 to 400 tokens, 16 at a time, for 8 tokens each. The
pairs take turns at going first, after a round of warm-up. A result is the median of the rounds' ratios. So
small a model leaves the patches' share of a step as large as it can be.
"""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.e2e import checks, tiny_model
from tests.e2e.pair import DecodeServer, NixlPair, NixlServer, Pair, PrefillServer, ask_all
from tests.e2e.server import FORK, running

ROUNDS = 60
PROMPTS = 32
VARIANTS = {
    "stock": ("0", "off"),
    "patched": ("1", "off"),
    "control": ("0", "off"),
    "checked": ("1", "enforce"),
}
"""The values of KV_PATCHES and of kv_checksum."""
RATIOS = (("patched", "stock", 0.97), ("control", "stock", None), ("checked", "patched", 0.95))
"""With the target of each."""


def nixl_servers(model, logs, **options):
    roles = ("kv_producer", "kv_consumer")
    return [NixlServer(model, role, log=log, **options) for role, log in zip(roles, logs, strict=True)]


def mooncake_servers(model, logs, **options):
    return [PrefillServer(model, log=logs[0], **options), DecodeServer(model, log=logs[1], **options)]


CONNECTORS = {"NIXL": (nixl_servers, NixlPair), "Mooncake": (mooncake_servers, Pair)}


def play(pairs):
    """Each pair's answers a second in each round."""
    names, rates = list(pairs), defaultdict(list)
    for seed in range(1 + ROUNDS):
        prompts, answers = tiny_model.prompts(PROMPTS, seed=seed), set()
        first = seed % len(names)
        for name in names[first:] + names[:first]:
            start = time.monotonic()
            answers.add(tuple(answer.tokens for answer in ask_all(pairs[name].complete, prompts)))
            rates[name].append(len(prompts) / (time.monotonic() - start))
        assert len(answers) == 1 and all(answers.pop()), "the answers differ"
    loaded = {checks.loaded_tokens(pair.decode) for pair in pairs.values()}
    assert len(loaded) == 1 and loaded.pop() > 0, "the pairs have loaded different numbers of tokens"
    return {name: each[1:] for name, each in rates.items()}


def measure(model, connector):
    make, client = CONNECTORS[connector]
    servers = {}
    for name, (patches, checksum) in VARIANTS.items():
        logs = [model / f"{connector} {name} {role}.log" for role in ("prefill", "decode")]
        servers[name] = make(model, logs, patches=patches, env=FORK, extra={"kv_checksum": checksum})
    with running(*(server for pair in servers.values() for server in pair)):
        rates = play({name: client(*pair) for name, pair in servers.items()})

    for name, other, target in RATIOS:
        own, base = rates[name], rates[other]
        ratios = sorted(ours / theirs for ours, theirs in zip(own, base, strict=True))
        note = (
            f"With {connector}, the {other} pair gave {statistics.median(base):.1f} answers a second and the "
            f"{name} pair {statistics.median(own):.1f}. The rounds' ratios went from {ratios[0]:.2f} to "
            f"{ratios[-1]:.2f}."
        )
        print(note)
        yield {
            "name": f"Answers per second, healthy {connector} pair, {name} over {other}",
            "ratio": statistics.median(ratios),
            "target": target,
            "better": "higher",
            "note": note,
        }


def main(model):
    print(json.dumps([result for connector in CONNECTORS for result in measure(model, connector)]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(tiny_model.write(Path(folder)))
