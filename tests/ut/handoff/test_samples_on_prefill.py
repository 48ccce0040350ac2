"""A prefill leg with `n` above 1, in whichever order its samples end and however its outputs are read."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.sampling_params import RequestOutputKind

from kv_patches.transfer.handoff import placement
from kv_patches.verify.harness.handoff.completions import CompletionCall
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import TO_PREFILL, RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP
from tests.ut.routers.api_server import api_server

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.mooncake-parameters")
KINDS = pytest.mark.parametrize("kind", RequestOutputKind, ids=lambda kind: kind.name)
BODY = {"prompt": list(range(1, 18)), "n": 3}


class SpreadPrefill(RoutedNixl):
    """Each sample has a prefill engine to itself, so a test chooses which of them ends next."""

    def __init__(self, keeps_samples_together=False):
        super().__init__()
        if not keeps_samples_together:
            self.enter_context(mock.patch.object(placement, "CHECKED", ()))
        self.engines = [self.prefill, *(self.fleet.start("kv_producer", SETUP).server for _ in range(2))]
        self.front = api_server(self.engines)

    def ask(self, kind, max_tokens=1):
        body = {**BODY, "max_tokens": max_tokens, "kv_transfer_params": TO_PREFILL}
        call = CompletionCall(self.front, body, output_kind=kind)
        self.front.core.deliver()
        return call

    def end(self, call, index):
        while not call.requests[index].is_finished():
            name = call.requests[index].request_id
            [engine] = [each for each in self.engines if name in each.scheduler.requests]
            engine.step()
            call.streams[0].read()

    def assert_decoded_from(self, hand_off):
        with self.counting_prefill() as chunks:
            assert (
                self.finish(self.post(self.decode, {"prompt": BODY["prompt"]}, hand_off)).outcome == "right"
            )
        assert chunks == [1]
        self.fleet.check_drained()


@KINDS
def test_the_first_output_and_the_last_carry_the_hand_off_whichever_sample_ends_first(kind):
    with SpreadPrefill() as pair:
        for order in itertools.permutations(range(3)):
            call = pair.ask(kind)
            for index in order:
                pair.end(call, index)
            assert call.outcome == "right"
            assert call.hand_offs[0] and call.hand_offs[0] == call.hand_offs[-1], order
            pair.assert_decoded_from(call.hand_offs[0])


def test_the_lease_does_not_run_out_while_a_sample_waits_in_a_busy_engine():
    with SpreadPrefill(keeps_samples_together=True) as pair:
        call = pair.ask(RequestOutputKind.FINAL_ONLY)
        with pair.fleet.nodes[0].frozen():
            for _ in range(12):
                pair.fleet.step(60)
        hand_off = pair.finish(call).hand_off
        for node in pair.fleet.nodes:
            pair.fleet.overwrite(node)
        with pair.counting_prefill() as chunks:
            decoded = pair.finish(pair.post(pair.decode, {"prompt": BODY["prompt"]}, hand_off))
        assert (decoded.outcome, chunks) == ("right", [1])


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_chunked_prefill_puts_the_hand_off_in_its_first_output(prefix_caching):
    with RoutedNixl(replace(SETUP, long_prefill_threshold=8, prefix_caching=prefix_caching)) as pair:
        for length in range(9, 27, 3):
            body = {"prompt": [length] * length, "n": 2}
            call = pair.finish(pair.post(pair.prefill, {**body, "max_tokens": 1, "stream": True}, TO_PREFILL))
            assert call.outcome == "right" and call.hand_offs[0]
            assert pair.finish(pair.post(pair.decode, body, call.hand_offs[0])).outcome == "right"
            assert pair.taken_blocks() == (0, 0)


@KINDS
def test_a_prefill_leg_that_runs_on_gets_every_token_once_and_then_the_hand_off(kind):
    with SpreadPrefill() as pair:
        for order in ((0, 1, 2), (2, 1, 0), (1, 2, 0)):
            call = pair.ask(kind, max_tokens=3)
            for index in order:
                pair.end(call, index)
            assert call.outcome == "right"
            assert call.hand_off["remote_block_ids"]


@KINDS
def test_an_abort_ends_the_answer_with_the_samples_that_had_ended(kind):
    with SpreadPrefill() as pair:
        for ended in ((), (0,), (1,), (2,), (0, 1), (1, 2), (2, 0)):
            call = pair.ask(kind)
            for index in ended:
                pair.end(call, index)
            call.abort()
            pair.front.core.deliver()
            assert call.done
            reasons = {index: each.finish_reason for index, each in call.streams[0].endings.items()}
            assert reasons == {index: "length" if index in ended else "abort" for index in range(3)}
            if call.hand_off:
                pair.assert_decoded_from(call.hand_off)
            pair.fleet.check_drained()


@KINDS
def test_a_connector_that_answers_with_no_hand_off_still_ends_every_sample(kind):
    with RoutedMooncake() as pair:
        sending, pulling = pair.legs()
        call = pair.finish(pair.post(pair.prefill, {**BODY, "max_tokens": 1}, sending, output_kind=kind))
        assert call.outcome == pair.finish(pair.post(pair.decode, BODY, pulling)).outcome == "right"
        assert pair.taken_blocks() == (0, 0)


@pytest.mark.parametrize("make", [RoutedNixl, RoutedMooncake])
def test_no_sample_waits_for_the_blocks_that_another_has_handed_off(make):
    with make(replace(SETUP, pool=7, prefix_caching=False)) as pair:
        sending, pulling = pair.legs() if make is RoutedMooncake else (TO_PREFILL, None)
        call = pair.finish(pair.post(pair.prefill, {**BODY, "max_tokens": 1}, sending))
        assert call.outcome == "right"
        with pair.counting_prefill() as chunks:
            answer = pair.finish(pair.post(pair.decode, {"prompt": BODY["prompt"]}, pulling or call.hand_off))
        assert (answer.outcome, chunks, pair.taken_blocks()) == ("right", [1], (0, 0))
