"""The faults of `nixl_faults` at TP 1, and two events that stock survives, with a stock pair beside."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

pytest.importorskip("nixl")

from tests.e2e import checks
from tests.e2e.nat import Nat
from tests.e2e.nixl_faults import LEASE_S, PAUSABLE, NixlFaults, overwrite, short_prompts
from tests.e2e.pair import NixlPair, NixlServer, ask_all
from tests.e2e.server import running
from tests.e2e.workloads import starved_prefill
from tests.ut.simulation.stock_limits import before


def hand_off_of(pair, prompt):
    return asyncio.run(pair.ask_prefill(prompt)).body["kv_transfer_params"]


@contextlib.contextmanager
def loading(decode, prompts):
    """The block must load each of the prompts."""
    loaded = checks.loaded_tokens(decode)
    yield
    assert checks.loaded_tokens(decode) - loaded >= sum(len(prompt) - 1 for prompt in prompts)


def call(server, path):
    httpx.post(server.url + path, timeout=60, trust_env=False, verify=False).raise_for_status()


def pause_under_reads(pair, prompts, threads):
    """The prefill server is frozen only so that no read has landed when the pause begins."""
    legs = [(hand_off_of(pair, prompt), prompt) for prompt in prompts]
    with pair.prefill.frozen():
        answers = [threads.submit(asyncio.run, pair.ask_decode(*leg, timeout_s=120)) for leg in legs]
        pair.decode.wait_until(lambda: pair.decode.metric("vllm:num_requests_waiting") == len(legs), "reads")
        call(pair.decode, "/pause?mode=keep&clear_cache=false")
    return answers


class TestEqualTp(NixlFaults):
    @pytest.fixture(scope="class")
    @classmethod
    def pairs(cls, pair, model, device, logs):
        """The patched pair, and a stock one like it."""

        def server(role, *arguments):
            options = {"lease_s": LEASE_S, "patches": "0", "device": device, "env": PAUSABLE}
            return NixlServer(model, role, *arguments, log=logs / f"nixl-stock-{role}.log", **options)

        with running(server("kv_producer", *starved_prefill(device)), server("kv_consumer")) as stock:
            pairs = NixlPair(pair.prefill, pair.decode), NixlPair(*stock)
            for each in pairs:
                ask_all(each.complete, short_prompts(1, 30))
            yield pairs

    def test_a_forgotten_side_channel_connection_fails_no_load(self, pairs, expected):
        prompts, forgotten = short_prompts(3, 31), []
        for pair in pairs:
            port = int(pair.prefill.env["VLLM_NIXL_SIDE_CHANNEL_PORT"])
            with Nat(port) as nat, loading(pair.decode, prompts):
                for prompt, right in zip(prompts, expected(prompts), strict=True):
                    hand_off = hand_off_of(pair, prompt) | {"remote_port": nat.port}
                    checks.assert_right([asyncio.run(pair.ask_decode(hand_off, prompt))], [right])
                    forgotten.append(nat.forget())
            checks.assert_alive_and_drained(*pair.servers)
        assert all(forgotten[: len(prompts)]), "the patched decode server had no connection to forget"

    def test_reads_that_have_landed_count_after_a_pause_that_outlasts_the_lease(self, pairs, expected):
        prompts, (patched, stock) = short_prompts(3, 32), pairs
        with ThreadPoolExecutor(2 * len(prompts)) as threads, loading(patched.decode, prompts):
            ours, theirs = (pause_under_reads(pair, prompts, threads) for pair in pairs)
            # The stock pair's leases began last, and nothing but their end frees its blocks.
            stock.prefill.wait_until(lambda: "Releasing expired" in stock.prefill.output(), "a lease's end")
            for pair in pairs:
                pair.prefill.wait_until_empty()
                overwrite(pair.prefill)
            assert not any(answer.done() for answer in ours + theirs)
            for pair in pairs:
                call(pair.decode, "/resume")
            checks.assert_right([answer.result() for answer in ours], expected(prompts))
        # From 0.35, stock declines a read that it has not polled within the lease.
        assert_of_stock = checks.assert_right if before("0.35") else checks.assert_right_or_failed
        assert_of_stock([answer.result() for answer in theirs], expected(prompts))
        checks.assert_alive_and_drained(*patched.servers, *stock.servers)
