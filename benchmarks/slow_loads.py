"""What NIXL reads that have not landed cost the other requests of a decode server.

A stock and a patched decode server run on CPU with a tiny Llama of 48 layers, eagerly. Each has posted 400
reads to a prefill server that is frozen. In a round, each generates 20 tokens for one more request while the
other is frozen, and they take turns at going first. The cost is the CPU time of the engine's process, with
all its threads. The result is the median of the rounds' ratios.
"""

import asyncio
import contextlib
import json
import re
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from tests.e2e import tiny_model
from tests.e2e.pair import NixlPair, NixlServer, Single, ask_all
from tests.e2e.server import FORK, running

LAYERS = 48
READS = 400
ROUNDS = 31
TOKENS = 20
PATIENCE_S = 1800


def server(model, role, patches):
    pool, log = ("--kv-cache-memory-bytes", 400 << 20), model / f"{role}{patches}"
    return NixlServer(model, role, *pool, lease_s=PATIENCE_S, patches=patches, env=FORK, log=log)


def step_ms(decode):
    engine = psutil.Process(int(re.search(r"EngineCore pid=(\d+)", decode.output())[1]))
    before = sum(engine.cpu_times()[:2])
    [answer] = ask_all(Single(decode).complete, [[5, 6, 7]], max_tokens=TOKENS, timeout_s=PATIENCE_S)
    assert len(answer.tokens) == TOKENS
    return (sum(engine.cpu_times()[:2]) - before) / TOKENS * 1000


def alone(decode, decodes):
    with contextlib.ExitStack() as stack:
        for other in decodes:
            if other is not decode:
                stack.enter_context(other.frozen())
        return step_ms(decode)


def rounds(decodes):
    def wait_for_the_reads():
        for each in decodes:
            each.wait_until(lambda each=each: each.metric("vllm:num_requests_waiting") == READS, "reads", 300)

    wait_for_the_reads()
    times = []
    for number in range(1 + ROUNDS):
        played = {each: alone(each, decodes) for each in (decodes if number % 2 else reversed(decodes))}
        times.append([played[each] for each in decodes])
    wait_for_the_reads()
    return times[1:]


async def beside_reads(pairs, legs):
    waiting = [asyncio.ensure_future(pair.ask_decode(*leg, 1, PATIENCE_S)) for pair in pairs for leg in legs]
    try:
        return await asyncio.to_thread(rounds, [pair.decode for pair in pairs])
    finally:
        for request in waiting:
            request.cancel()


def main(model):
    prefill = server(model, "kv_producer", "1")
    pairs = [NixlPair(prefill, server(model, "kv_consumer", patches)) for patches in ("0", "1")]
    with running(prefill, *(pair.decode for pair in pairs)):
        for pair in pairs:
            assert ask_all(pair.complete, tiny_model.prompts(1, 8, 8), timeout_s=PATIENCE_S)[0].tokens
        prompts = tiny_model.prompts(READS, 4, 4, seed=1)
        answers = ask_all(pairs[0].ask_prefill, prompts, concurrency=64, timeout_s=PATIENCE_S)
        legs = list(zip((answer.body["kv_transfer_params"] for answer in answers), prompts, strict=True))
        with prefill.frozen():
            times = asyncio.run(beside_reads(pairs, legs))

    ratios = sorted(ours / theirs for theirs, ours in times)
    theirs, ours = (statistics.median(each) for each in zip(*times, strict=True))
    note = (
        f"A step took {theirs:.1f} ms of CPU on stock and {ours:.1f} ms patched. "
        f"The rounds' ratios went from {ratios[0]:.2f} to {ratios[-1]:.2f}."
    )
    print(note)
    result = {"name": f"Decode step beside {READS} NIXL reads in flight, patched over stock", "note": note}
    print(json.dumps([{**result, "ratio": statistics.median(ratios), "target": 1.1, "better": "lower"}]))


if __name__ == "__main__":
    config = tiny_model.CONFIG | {"num_hidden_layers": LAYERS}
    deeper = mock.patch.multiple(tiny_model, LAYERS=LAYERS, CONFIG=config)
    with tempfile.TemporaryDirectory() as folder, deeper:
        main(tiny_model.write(Path(folder)))
