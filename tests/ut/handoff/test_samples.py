"""Several requests with one hand-off: the samples of a body, equal prompts, and a leg that is sent again."""

import inspect
import pickle
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch

from kv_patches.engine import added_fields
from kv_patches.runtime import wrap
from kv_patches.transfer.handoff import admissions, block_copies, check, samples
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import RoutedNixl
from kv_patches.verify.harness.handoff.pairs import SETUP
from kv_patches.verify.harness.mooncake.fleet import LegResult, MooncakeFleet
from kv_patches.verify.harness.mooncake.ranks import TAKES_PP, TAKES_STATE, CacheShape
from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.server.executor import Executor
from kv_patches.verify.harness.server.model import Recurrent

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.mooncake-parameters")
BOTH = pytest.mark.parametrize("make", [RoutedNixl, RoutedMooncake])
UNCACHED = replace(SETUP, prefix_caching=False)


def prompt(start, length=10):
    return list(range(start, start + length))


def prefilled(pair, body):
    """The `kv_transfer_params` of the decode leg."""
    if isinstance(pair, RoutedNixl):
        return pair.hand_off(body)
    sending, pulling = pair.legs()
    pair.finish(pair.post(pair.prefill, {**body, "max_tokens": 1}, sending))
    return pulling


def is_right(request):
    return list(request.output_token_ids) == answers.answer(list(request.prompt_token_ids), 4)


@BOTH
@pytest.mark.parametrize(
    ("setup", "options"),
    [
        (SETUP, {}),
        (UNCACHED, {"beside": []}),
        (replace(UNCACHED, async_scheduling=False), {}),
        (replace(UNCACHED, max_running=1), {}),
    ],
    ids=["prefix cache", "under multi", "no overlap", "one at a time"],
)
def test_every_sample_computes_only_its_last_token(make, setup, options):
    with make(setup, **options) as pair, pair.counting_prefill() as chunks:
        for length in (8, 11, 15):
            assert pair.route({"prompt": prompt(1, length), "n": 3}).outcome == "right"
        assert pair.route({"prompt": [prompt(30)] * 2, "n": 2}).outcome == "right"
        assert (chunks, pair.taken_blocks()) == ([1] * 13, (0, 0))


@BOTH
def test_samples_are_loaded_from_a_stock_prefill_server(make):
    with make(UNCACHED, stock="kv_producer") as pair, pair.counting_prefill() as chunks:
        body = {"prompt": prompt(1), "n": 3}
        assert pair.finish(pair.post(pair.decode, body, prefilled(pair, body))).outcome == "right"
        assert chunks == [1, 1, 1]


@pytest.mark.parametrize(
    "changes", [{"windows": (None, 8)}, {"tp": 2}, {"draft_tokens": 2}, {"v2_runner": True}], ids=str
)
def test_samples_get_every_cache_group_on_every_rank(changes):
    with RoutedNixl(replace(SETUP, pool=64, **changes)) as pair, pair.counting_prefill() as chunks:
        assert {pair.route({"prompt": prompt(1, each), "n": 2}).outcome for each in (14, 19)} == {"right"}
        assert (len(chunks), pair.taken_blocks()) == (4, (0, 0))
        assert max(chunks) <= 1 + changes.get("draft_tokens", 0)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_each_sample_of_a_hybrid_model_starts_from_the_loaded_state(prefix_caching):
    if not TAKES_STATE:
        pytest.skip("this release's connector sends no recurrent state")
    # The connector takes a Mamba layer to have two states.
    two_states = {
        "get_state_shape": lambda layer: ((layer.block_size,),) * 2,
        "get_state_dtype": lambda layer: (torch.float32,) * 2,
    }
    setup = replace(SETUP, pool=64, recurrent=True, prefix_caching=prefix_caching)
    with mock.patch.multiple(Recurrent, **two_states), RoutedMooncake(setup) as pair:
        with pair.counting_prefill() as chunks:
            assert {pair.route({"prompt": prompt(1, each), "n": 3}).outcome for each in (14, 19)} == {"right"}
        assert (chunks, pair.taken_blocks()) == ([1] * 6, (0, 0))


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        (CacheShape(kernel_blocks=2), {}),
        (CacheShape(heads=1, is_mla=True), {}),
        (CacheShape(), {"pp": 2, "tp": 2}),
    ],
    ids=["kernel blocks", "MLA", "PP and TP"],
)
def test_a_copy_reaches_every_layer_of_every_rank(shape, changes):
    if (changes or shape.kernel_blocks > 1) and not TAKES_PP:
        pytest.skip("this release's connector takes neither PP nor split blocks")
    with MooncakeFleet(shape) as fleet:
        prefill, decode = (fleet.start(role, **changes) for role in ("kv_producer", "kv_consumer"))
        prefill.prefill("twice", prompt(20))
        legs = [decode.decode("twice", prompt(20), prefill) for _ in range(2)]
        assert [(fleet.result(each), each.loaded_tokens) for each in legs] == [(LegResult.RIGHT, 9)] * 2
        fleet.check_drained()


def test_samples_that_do_not_fit_at_once_get_their_kv_after_the_prefill_server_has_reused_its_blocks():
    with (
        RoutedNixl(replace(UNCACHED, pool=8), stock="kv_producer") as pair,
        pair.counting_prefill() as chunks,
    ):
        body = {"prompt": prompt(1), "n": 5}
        call = pair.post(pair.decode, body, pair.hand_off({"prompt": prompt(1)}))
        pair.run(lambda: not pair.prefill.scheduler.requests)
        assert len(chunks) < 5
        pair.fleet.overwrite(pair.fleet.nodes[0])
        assert (pair.finish(call).outcome, chunks, pair.taken_blocks()) == ("right", [1] * 5, (0, 0))


@BOTH
def test_a_pool_with_room_for_one_sample_serves_them_all(make):
    with make(replace(UNCACHED, pool=5)) as pair, pair.counting_prefill() as chunks:
        with mock.patch.object(admissions, "UNUSABLE") as computed:
            assert pair.route({"prompt": prompt(1), "n": 3}).outcome == "right"
        assert (chunks, computed.record.call_count, pair.taken_blocks()) == ([1, 10, 10], 2, (0, 0))


@BOTH
def test_the_other_samples_are_loaded_whenever_some_are_aborted(make):
    with make(UNCACHED) as pair, pair.counting_prefill() as chunks:
        for steps in range(8):
            for aborted in ([0], [1], [0, 2], [0, 1, 2]):
                body = {"prompt": prompt(steps + 10 * len(aborted)), "n": 3}
                requests = pair.post(pair.decode, body, prefilled(pair, body)).requests
                pair.run(lambda: False, steps)
                for index in aborted:
                    pair.decode.abort(requests[index].request_id)
                assert pair.taken_blocks() == (0, 0), (steps, aborted)
                pair.run(lambda: not pair.decode.has_work)
                assert all(is_right(each) for index, each in enumerate(requests) if index not in aborted)
        assert set(chunks) == {1}
        assert not pair.decode.scheduler.requests


@pytest.mark.parametrize(("policy", "outcome"), [("fail", "error"), ("recompute", "right")])
def test_the_samples_of_a_load_that_fails_end_as_the_policy_says(policy, outcome):
    with RoutedMooncake(kv_load_failure_policy=policy) as pair:
        call = pair.route({"prompt": prompt(1)}, {"prompt": prompt(2), "n": 3})
        assert (call.outcome, pair.taken_blocks()) == (outcome, (0, 0))
        assert {is_right(each) for each in call.requests} == {policy == "recompute"}
        assert pair.finish(pair.post(pair.decode, {"prompt": [*prompt(2), 1]})).outcome == "right"


def test_a_copy_that_fails_is_a_failed_load():
    with RoutedNixl(UNCACHED, kv_load_failure_policy="recompute") as pair, pair.counting_prefill() as chunks:
        with mock.patch.object(block_copies, "copy_blocks", side_effect=RuntimeError("out of memory")):
            assert pair.route({"prompt": prompt(1), "n": 2}).outcome == "right"
        assert (sorted(chunks), pair.taken_blocks()) == ([1, 10], (0, 0))


@pytest.mark.parametrize("has_package", [True, False])
def test_an_engine_on_several_nodes_copies_only_if_every_worker_can(has_package):
    from vllm.config import ParallelConfig
    from vllm.v1.serial_utils import run_method

    def ask(inner, executor, method, *args, **kwargs):
        if isinstance(method, str):
            return inner(method, *args, **kwargs)
        sent = pickle.dumps(method)
        assert b"kv_patches" not in sent
        workers = [executor.ranks[0].worker, executor.ranks[1].worker if has_package else object()]
        return [run_method(worker, sent, kwargs["args"], {}) for worker in workers]

    with mock.patch.object(ParallelConfig, "use_ray", True), wrap(Executor, "collective_rpc", ask):
        pair = RoutedNixl(replace(UNCACHED, tp=2))
    with pair, pair.counting_prefill() as chunks:
        if not has_package:
            del pair.decode.executor.ranks[1].connector.bind_connector_metadata
        assert pair.route({"prompt": prompt(1), "n": 2}).outcome == "right"
        assert (sorted(chunks), pair.taken_blocks()) == ([1, 1 if has_package else 10], (0, 0))


def test_the_reader_waits_for_a_sample_that_an_idle_scheduler_puts_off():
    with RoutedNixl(UNCACHED) as pair, pair.counting_prefill() as chunks:
        body = {"prompt": prompt(1), "n": 2}
        call = pair.post(pair.decode, body, pair.hand_off(body))

        def look_up(inner, request):
            """As a store beside NIXL does, under `MultiConnector`."""
            return (None, False) if request is call.requests[1] else inner(request)

        with wrap(pair.decode.scheduler.connector, "get_num_new_matched_tokens", look_up):
            pair.run(lambda: False, steps=30)
        assert (pair.finish(call).outcome, chunks) == ("right", [1, 1])


def test_the_reader_waits_for_a_late_sample_but_not_for_ever():
    with RoutedNixl(UNCACHED) as pair, pair.counting_prefill() as chunks:
        body = {"prompt": prompt(1)}
        hand_off = {**pair.hand_off(body), added_fields.SAMPLES: 3}
        first = pair.post(pair.decode, body, {**hand_off, added_fields.SAMPLE: 0})
        pair.run(lambda: not pair.prefill.scheduler.requests)
        second = pair.finish(pair.post(pair.decode, body, {**hand_off, added_fields.SAMPLE: 1}))
        assert (second.outcome, first.done) == ("right", False)
        pair.fleet.step(samples.PATIENCE_SECONDS)
        pair.finish(first)
        third = pair.post(pair.decode, body, {**hand_off, added_fields.SAMPLE: 2})
        assert (first.outcome, pair.finish(third).outcome, chunks) == ("right", "right", [1, 1, 10])


@BOTH
@pytest.mark.parametrize("steps", [0, 1])
def test_a_leg_that_is_sent_again_before_its_first_try_has_ended_is_loaded(make, steps):
    with make(UNCACHED) as pair, pair.counting_prefill() as chunks:
        body = {"prompt": prompt(1)}
        params = prefilled(pair, body)
        first = pair.post(pair.decode, body, params)
        pair.run(lambda: False, steps)
        second = pair.post(pair.decode, body, params)
        first.abort()
        assert (pair.finish(second).outcome, chunks, pair.taken_blocks()) == ("right", [1], (0, 0))


def test_another_prompt_that_names_the_hand_off_gets_no_copy():
    with RoutedNixl(UNCACHED) as pair, pair.counting_prefill() as chunks:
        params = pair.hand_off({"prompt": prompt(1)})
        calls = [pair.post(pair.decode, {"prompt": prompt(each)}, params) for each in (1, 2)]
        assert ([pair.finish(each).outcome for each in calls], sorted(chunks)) == (["right"] * 2, [1, 10])


def test_an_abort_of_all_requests_leaves_no_sample_and_no_block():
    from vllm.v1.request import RequestStatus

    with RoutedNixl(replace(UNCACHED, pool=8)) as pair:
        for steps in range(8):
            body = {"prompt": prompt(steps), "n": 4}
            requests = pair.post(pair.decode, body, pair.hand_off(body)).requests
            pair.run(lambda: False, steps)
            pair.decode.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            assert all(each.is_finished() for each in requests)
            assert (pair.taken_blocks()[1], pair.decode.scheduler.requests) == (0, {}), steps


@pytest.mark.parametrize("seed", range(4))
def test_starved_bodies_with_samples_and_aborts_are_right_and_leak_nothing(seed):
    chance = random.Random(seed)
    setup = replace(SETUP, pool=14, prefix_caching=bool(seed % 2), async_scheduling=seed < 3, token_budget=12)
    with RoutedNixl(setup) as pair:
        kept = []
        for _ in range(12):
            body = {"prompt": prompt(chance.randrange(3), chance.randint(2, 17)), "n": chance.randint(1, 4)}
            kept += pair.post(pair.decode, body, pair.hand_off(body)).requests
            pair.run(lambda: False, chance.randrange(4))
            if chance.random() < 0.4:
                pair.decode.abort(kept.pop(-chance.randint(1, min(4, len(kept)))).request_id)
        pair.run(lambda: not pair.decode.has_work, steps=2000)
        assert (all(map(is_right, kept)), pair.taken_blocks()) == (True, (0, 0))


@pytest.mark.parametrize(
    ("make_cache", "of_block"),
    [
        (lambda: torch.rand(2, 6, 4, 3), lambda cache, at: cache[:, at]),
        (lambda: torch.rand(18, 2, 4), lambda cache, at: cache[3 * at : 3 * at + 3]),
        (lambda: torch.rand(6, 4, 3).permute(0, 2, 1), lambda cache, at: cache[at]),
        (lambda: torch.rand(6, 10)[:, :7], lambda cache, at: cache[at]),
        (lambda: (torch.rand(6, 64) * 99).to(torch.float8_e4m3fn), lambda cache, at: cache[at].float()),
    ],
    ids=["keys apart", "kernel blocks", "heads first", "padded pages", "fp8"],
)
def test_a_copy_changes_just_its_blocks_in_each_layout(make_cache, of_block):
    cache = make_cache()
    before = cache.clone()
    with mock.patch.object(block_copies, "CHUNK_BYTES", 1):
        block_copies.copy_blocks([(cache, None)], 6, [(1, 4), (1, 2), (5, 3)])
    for block, source in enumerate([0, 1, 1, 5, 1, 5]):
        assert torch.equal(of_block(cache, block), of_block(before, source))


def test_a_cache_of_an_unknown_layout_is_not_copied():
    with pytest.raises(ValueError, match="does not have 6 blocks"):
        block_copies.copy_blocks([torch.rand(3, 6, 4)], 6, [(1, 2)])


@pytest.mark.parametrize(("connector", "engines"), [("NixlConnector", 1), ("MoRIIOConnector", 2)])
@pytest.mark.parametrize("half", [check.LOAD, check.HAND_OFF])
def test_the_samples_of_a_hand_off_go_to_one_dp_engine(connector, engines, half):
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    balancing = inspect.getsource(DPLBAsyncMPClient)
    client = object.__new__(DPLBAsyncMPClient)
    transfer = SimpleNamespace(kv_connector=connector, kv_connector_extra_config={})
    vars(client).update(
        vllm_config=SimpleNamespace(kv_transfer_config=transfer),
        core_engines=[b"0", b"1"],
        lb_engines=[[0] * (3 if "kv_cache_usage" in balancing else 2) for _ in range(2)],
        engine_inflight=Counter(),
        streaming_reqs=set(),
        eng_start_index=0,
        client_count=1,
        reqs_in_flight={},
    )

    def place(body, index):
        params = {half: True, added_fields.SAMPLE: index, added_fields.SAMPLES: 3}
        params["remote_request_id"] = body if half == check.LOAD else None
        unused = ("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank")
        request = EngineCoreRequest(
            request_id=f"{index}_{body}",
            external_req_id=body,
            prompt_token_ids=[1],
            sampling_params=SamplingParams(extra_args={"kv_transfer_params": params}),
            arrival_time=0,
            **dict.fromkeys(unused),
        )
        return client.get_core_engine_for_request(request)

    placed = {body: {place(body, index) for index in range(3)} for body in "ab"}
    assert [len(each) for each in placed.values()] == [engines, engines]
    assert set.union(*placed.values()) == {b"0", b"1"}
