"""What the check of a hand-off costs a scheduler, for a prompt of 128,000 tokens.

The real scheduler half of `NixlConnector` gets a new request in each round, with the check and without,
turn by turn in one process. The prefill server ends it and takes the fingerprint. The decode server is told
of it and asked for its tokens, which checks the fields, 8,000 block ids, the size and the fingerprint. Then
it is asked again, as in each step while it waits for blocks. A figure is the difference of the medians of
the CPU time.
"""

import json
import os
import statistics
import time
from collections import defaultdict

from kv_patches.verify.harness import host

TOKENS, BLOCK_SIZE, ROUNDS, LIMIT_MS = 128_000, 16, 21, 10


def start(role, is_stock):
    from kv_patches.verify.harness import engine
    from kv_patches.verify.harness.handoff.pairs import unchecked

    with unchecked(is_stock):
        transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        return engine.make_scheduler(engine.Setup(block_size=BLOCK_SIZE, transfer=transfer)).connector


def new_request(name, params):
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

    sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
    return Request(name, list(range(1000, 1000 + TOKENS)), sampling, None)


def one_round(name, prefill, decode):
    """Milliseconds, by part."""
    from vllm.v1.request import RequestStatus

    spent = {}

    def timed(part, call, *args):
        start = time.thread_time()
        result = call(*args)
        spent[part] = spent.get(part, 0) + (time.thread_time() - start) * 1e3
        return result

    request, blocks = (
        new_request(name, {"do_remote_decode": True}),
        (list(range(1, TOKENS // BLOCK_SIZE + 1)),),
    )
    request.status, request.num_computed_tokens = RequestStatus.FINISHED_LENGTH_CAPPED, TOKENS
    _, hand_off = timed("prefill", prefill.request_finished_all_groups, request, blocks)
    request = new_request(name, json.loads(json.dumps(hand_off)))
    timed("decode", decode.on_new_request, request)
    for part in ("decode", "again"):
        assert timed(part, decode.get_num_new_matched_tokens, request, 0) == (TOKENS, True)
    return spent


def main():
    os.environ["KV_PATCHES"] = "1"
    host.prepare()
    pairs = {stock: (start("kv_producer", stock), start("kv_consumer", stock)) for stock in (True, False)}
    samples = defaultdict(list)
    for number in range(ROUNDS):
        for is_stock, pair in pairs.items():
            for part, milliseconds in one_round(f"request-{number}", *pair).items():
                samples[part, is_stock].append(milliseconds)
    added = {
        part: statistics.median(samples[part, False]) - statistics.median(samples[part, True])
        for part in ("prefill", "decode", "again")
    }
    note = (
        f"The check adds {added['prefill']:.1f} ms on the prefill server and {added['decode']:.1f} ms on the "
        f"decode server, and then {added['again'] * 1e3:.0f} µs in each step that the request waits."
    )
    print(note)
    figures = [
        (f"Check of a hand-off of {TOKENS:,} tokens, over {LIMIT_MS} ms", added["decode"] / LIMIT_MS, 1),
        (f"Fingerprint on the prefill server, over {LIMIT_MS} ms", added["prefill"] / LIMIT_MS, 1),
        ("A later step, over the first check", added["again"] / added["decode"], 0.05),
    ]
    results = [
        {"name": name, "ratio": round(ratio, 3), "target": target, "better": "lower"}
        for name, ratio, target in figures
    ]
    print(json.dumps([*results[:-1], {**results[-1], "note": note}]))


if __name__ == "__main__":
    main()
