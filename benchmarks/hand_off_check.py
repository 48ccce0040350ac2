"""What the check of a hand-off costs a scheduler, for a prompt of 128,000 tokens.

The real scheduler half of `NixlConnector` gets a new request in each round, with the check and without,
turn by turn in one process. The prefill server ends it and takes the fingerprint. The decode server is told
of it and asked for its tokens, which checks the fields, 8,000 block ids, the size and the fingerprint. Then
it is asked again, as in each step while it waits for blocks. A figure is the difference of the medians of
the CPU time.

Then whole requests go through real prefill and decode schedulers, at one size and at ten times that size: the
queue with its peers, and the prompt. The workers' reports are made up. A figure is the growth of the CPU time
for each request or token.
"""

import gc
import json
import os
import statistics
import time
from collections import defaultdict
from unittest import mock

from kv_patches.verify.harness import host

TOKENS, BLOCK_SIZE, ROUNDS, LIMIT_MS = 128_000, 16, 21, 10
SIZES = {
    "5,000 waiting requests from 64 peers, over 500 from 6": ((500, 6, 32, 1), (5000, 64, 32, 1)),
    "5,000 waiting samples from 64 peers, over 500 from 6": ((250, 6, 32, 2), (2500, 64, 32, 2)),
    "Prompts of 128,000 tokens, over 12,800": ((4, 1, TOKENS // 10, 2), (4, 1, TOKENS, 2)),
}
"""The bodies, the prefill servers, the tokens of a prompt and the samples of a body."""
GROWTH = 1.5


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


def scheduler_of(role, pool):
    from kv_patches.verify.harness import engine
    from kv_patches.verify.harness.driver import Driver

    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    setup = engine.Setup(pool, BLOCK_SIZE, async_scheduling=False, token_budget=2 * TOKENS, transfer=transfer)
    model = engine.changed(engine.make_config(setup).model_config, max_model_len=2 * TOKENS)
    with mock.patch.object(engine, "_model_config", return_value=model):
        return Driver(setup)


def drain(server):
    """The outputs of all its requests. Each load ends in its step, and each hand-off is read in the next."""
    from vllm.v1.outputs import KVConnectorOutput

    outputs = []
    while server.scheduler.requests:
        step = server.scheduler.schedule()
        metadata = step.kv_connector_metadata
        loaded = {name for name, load in metadata.reqs_to_recv.items() if load.local_block_ids}
        outputs += server.end_step(
            step, KVConnectorOutput(finished_recving=loaded, finished_sending=set(metadata.reqs_to_send))
        )
        assert server.setup.transfer["kv_role"] == "kv_producer" or set(
            step.num_scheduled_tokens.values()
        ) <= {1}
    return outputs


def seconds_for_each_token(bodies, peers, tokens, samples):
    """All decode legs are queued at once, and every tenth body's client then leaves."""
    from kv_patches.engine.added_fields import SAMPLE, SAMPLES

    def send(server, name, number, params):
        server.add_request(
            name, range(number, number + tokens), sampling={"extra_args": {"kv_transfer_params": params}}
        )

    pool = max(64, 3 * tokens // BLOCK_SIZE)
    prefills, decode = (
        [scheduler_of("kv_producer", pool) for _ in range(peers)],
        scheduler_of("kv_consumer", pool),
    )
    gc.collect()
    start = time.process_time()
    for number in range(bodies):
        send(prefills[number % peers], str(number), number, {"do_remote_decode": True})
    for output in [output for server in prefills for output in drain(server)]:
        for index in range(samples):
            notes = {SAMPLE: index, SAMPLES: samples} if samples > 1 else {}
            hand_off = json.loads(json.dumps(output.kv_transfer_params)) | notes
            send(decode, f"{index}_{output.request_id}", int(output.request_id), hand_off)
    leaving = [f"{index}_{number}" for number in range(0, bodies, 10) for index in range(samples)]
    decode.abort(leaving)
    assert len(drain(decode)) == bodies * samples - len(leaving)
    return (time.process_time() - start) / (bodies * samples * tokens)


def growth(small, large):
    rounds = [(seconds_for_each_token(*small), seconds_for_each_token(*large)) for _ in range(2)]
    return min(each[1] for each in rounds) / min(each[0] for each in rounds)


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
        *((name, growth(*sizes), GROWTH) for name, sizes in SIZES.items()),
    ]
    results = [
        {"name": name, "ratio": round(ratio, 3), "target": target, "better": "lower"}
        for name, ratio, target in figures
    ]
    print(json.dumps([*results[:-1], {**results[-1], "note": note}]))


if __name__ == "__main__":
    main()
