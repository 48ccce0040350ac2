"""What befalls a patched NIXL pair behind vllm-router. The tests share the servers, and run in order."""

import asyncio
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import checks, tiny_model
from tests.e2e.pair import NixlPair, NixlServer, Router, Single, ask_all, gather, post
from tests.e2e.server import FORK, running
from tests.e2e.workloads import starved_prefill

LEASE_S = 9
PAUSABLE = {**FORK, "VLLM_SERVER_DEV_MODE": "1"}
_ANSWERED = "vllm:request_success_total"
_SEEDS = itertools.count(1000)


def short_prompts(count, seed):
    return tiny_model.prompts(count, 70, 120, seed=seed)


def overwrite(prefill):
    """Other prompts take every free block of a starved pool."""
    ask_all(Single(prefill).complete, tiny_model.prompts(3, 400, 400, seed=next(_SEEDS)), max_tokens=1)


class Deployment:
    def __init__(self, prefill, decode, replica, router):
        self.servers = self.prefill, self.decode, self.replica = prefill, decode, replica
        self.complete = Single(router).complete

    async def between_the_legs(self, prompts, event):
        """The router has the hand-offs, and the decode server sees them only after `event()`."""
        done = self.prefill.metric(_ANSWERED) + len(prompts)

        def after_the_first_leg():
            self.prefill.wait_until(lambda: self.prefill.metric(_ANSWERED) >= done, "prefill")
            event()

        with self.decode.frozen():
            answers = asyncio.ensure_future(gather(self.complete, prompts, timeout_s=200))
            await asyncio.to_thread(after_the_first_leg)
        return await answers

    def assert_recovered(self, prompts, expected):
        """No cache has kept anything wrong."""
        checks.assert_alive_and_drained(*self.servers)
        for complete in (Single(self.decode).complete, self.complete):
            checks.assert_right(ask_all(complete, prompts), expected(prompts))
        checks.assert_alive_and_drained(*self.servers)


class NixlFaults:
    prefill_tp = decode_tp = 1

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, model, device, logs):
        def server(name, role, *arguments, **options):
            log = logs / f"nixl-{cls.prefill_tp}-{cls.decode_tp}-{name}.log"
            return NixlServer(
                model, role, *arguments, lease_s=LEASE_S, log=log, device=device, env=PAUSABLE, **options
            )

        servers = (
            server("prefill", "kv_producer", "-tp", cls.prefill_tp, *starved_prefill(device), engine_id="p"),
            server("decode", "kv_consumer", "-tp", cls.decode_tp),
            server("replica", "kv_consumer", on_failure="recompute", beside=[]),
        )
        # Each failure must reach the test, and a server that is frozen on purpose must stay in use.
        patient = ("--disable-retries", "--disable-circuit-breaker", "--health-failure-threshold", 1000)
        with running(*servers), running(Router(*servers[:2], *patient, log=logs / "router.log")) as [router]:
            for decode in servers[1:]:  # A first step and a first handshake may outlast so short a lease.
                ask_all(NixlPair(servers[0], decode).complete, short_prompts(1, 20))
            yield Deployment(*servers, router)

    def test_behind_a_starved_prefill_server_every_answer_is_loaded_and_right(self, pair, expected):
        prompts = tiny_model.prompts(24, 100, 300, seed=21)
        before = checks.loaded_tokens(pair.decode)
        checks.assert_right(ask_all(pair.complete, prompts), expected(prompts))
        checks.assert_alive_and_drained(*pair.servers)
        assert checks.preemptions(pair.prefill)
        assert checks.loaded_tokens(pair.decode) - before >= sum(len(prompt) - 1 for prompt in prompts)

    def test_clients_that_disconnect_leave_nothing_behind(self, pair, expected):
        prompts, patience = short_prompts(6, 22), iter((0.01, 0.03, 0.06, 0.1, 0.2, 0.4))
        answers = ask_all(lambda prompt: pair.complete(prompt, 380, next(patience)), prompts, concurrency=2)
        assert any(answer.hung for answer in answers)
        pair.assert_recovered(prompts, expected)

    def test_a_list_of_prompts_gets_an_answer_for_each(self, pair, expected):
        prompts = [*short_prompts(2, 23), *tiny_model.prompts(1, 200, 200, seed=23)]
        choices = asyncio.run(pair.complete(prompts)).body["choices"]
        assert [tuple(choice["token_ids"]) for choice in choices] == expected(prompts)
        pair.assert_recovered(prompts, expected)

    def test_a_leg_that_comes_after_the_lease_fails(self, pair, expected):
        def expire():
            pair.prefill.wait_until_empty()
            overwrite(pair.prefill)

        prompts = short_prompts(3, 24)
        assert all(answer.failed for answer in asyncio.run(pair.between_the_legs(prompts, expire)))
        pair.assert_recovered(prompts, expected)

    def test_a_leg_that_is_sent_again_is_computed_again(self, pair, expected):
        [prompt] = prompts = short_prompts(1, 25)
        client = NixlPair(pair.prefill, pair.decode)
        hand_off = asyncio.run(client.ask_prefill(prompt)).body["kv_transfer_params"]
        for decode in (pair.decode, pair.replica, pair.decode, pair.replica):
            answer = asyncio.run(post(decode, prompt, 8, 60, kv_transfer_params=hand_off))
            checks.assert_right([answer], expected(prompts))
            pair.prefill.wait_until_empty()
            overwrite(pair.prefill)
        assert pair.replica.metric("kv_patches_lapsed_leases_total")
        pair.assert_recovered(prompts, expected)

    def test_requests_for_a_frozen_prefill_server_end_at_the_limit(self, pair, expected):
        prompts, client = short_prompts(3, 26), NixlPair(pair.prefill, pair.replica)
        hand_off = asyncio.run(client.ask_prefill(prompts[0])).body["kv_transfer_params"]

        with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:

            def freeze():
                stack.enter_context(pair.prefill.frozen())
                beside.append(threads.submit(asyncio.run, client.ask_decode(hand_off, prompts[0])))

            beside = []
            failed = asyncio.run(pair.between_the_legs(prompts[1:], freeze))
        checks.assert_right([beside[0].result()], expected(prompts[:1]))
        assert all(answer.failed for answer in failed)
        assert pair.decode.metric("kv_patches_timed_out_loads_total")
        pair.assert_recovered(prompts, expected)

    def test_a_prefill_server_that_is_killed_and_restarted_is_found_again(self, pair, expected):
        prompts, later = short_prompts(3, 27), short_prompts(3, 28)
        assert all(each.failed for each in asyncio.run(pair.between_the_legs(prompts, pair.prefill.restart)))
        ask_all(Single(pair.prefill).complete, short_prompts(1, 29))
        checks.assert_right(ask_all(pair.complete, later), expected(later))
        pair.assert_recovered(prompts, expected)
