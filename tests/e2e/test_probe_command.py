"""`kv-patches probe` on real pairs: sound and busy, and then with each kind of damage."""

import asyncio
import contextlib
import itertools
import threading

import pytest

pytest.importorskip("vllm")

from tests.e2e import damage, probe, tiny_model
from tests.e2e.checks import assert_alive_and_drained, explained, run_probe
from tests.e2e.pair import DecodeServer, NixlPair, NixlServer, Pair, PrefillServer, Single
from tests.e2e.server import FORK, running


@contextlib.contextmanager
def traffic(*clients):
    """Each client sends one new prompt after another. Gives the list of their answers."""
    answers, done = [], threading.Event()

    async def send(number, client):
        for seed in itertools.count(number, len(clients)):
            answers.append(await client.complete(*tiny_model.prompts(1, 40, 200, seed)))
            await asyncio.sleep(0.1)
            if done.is_set():
                return

    async def send_all():
        await asyncio.gather(*itertools.starmap(send, enumerate(clients)))

    thread = threading.Thread(target=asyncio.run, args=(send_all(),))
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("connector", ["nixl", "mooncake"])
def test_it_passes_a_busy_sound_pair_and_catches_each_kind_of_damage(connector, model, device, logs):
    def options(side):
        return {
            "log": logs / f"probed-{connector}-{side}.log",
            "device": device,
            "env": FORK | probe.ENVIRONMENT,
        }

    if connector == "nixl":
        pytest.importorskip("nixl")
        prefill = NixlServer(model, "kv_producer", *damage.ARGUMENTS, **options("prefill"))
        decode = NixlServer(model, "kv_consumer", *damage.ARGUMENTS, **options("decode"))
        client, arguments = NixlPair, ()
    else:
        prefill = PrefillServer(model, *damage.ARGUMENTS, **options("prefill"))
        decode = DecodeServer(model, *damage.ARGUMENTS, **options("decode"))
        client, arguments = Pair, ("--bootstrap", prefill.bootstrap_url)

    with running(prefill, decode):
        with traffic(client(prefill, decode), Single(decode)) as others:
            code, report = run_probe(prefill, decode, *arguments, "--requests", 40, "--concurrency", 4)
        assert (code, report["failing_lengths"]) == (0, [])
        assert {(each["result"], each["checked_by"]) for each in report["prompts"]} == {("sound", "checksum")}
        assert len(others) > 2
        assert all(answer.tokens for answer in others)
        for side in ("prefill", "decode"):
            assert report[side]["version"]
            assert f"worker.{connector}-failures" in report[side]["active"]
            assert (
                len({"worker.nixl-failures", "worker.mooncake-failures"} & set(report[side]["active"])) == 1
            )
        assert_alive_and_drained(prefill, decode)
        assert explained(prefill, decode) == set()

        size = report["decode"]["block_size"]
        short, long = damage.POSITION * size, (damage.POSITION + 1) * size + 1
        for kind in damage.KINDS:
            damage.start(kind, prefill, decode)
            code, report = run_probe(prefill, decode, *arguments, "--lengths", f"{short},{long},500")
            assert (code, report["failing_lengths"]) == (1, [long, 500]), kind
            assert report["prompts"][-1]["wrong_tokens"][-1][-1] == (damage.POSITION + 1) * size
        assert explained(decode) == {"worker.kv-checksum"}
