"""The installed engine's store connector, with both of its halves and the real runners."""

import importlib.util
import pickle
import pickletools
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kv_patches.connectors.mooncake_store import releases
from kv_patches.runtime import wrap
from kv_patches.transfer.stores import late_gets, lookups, outages
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.server import device
from kv_patches.verify.harness.stores import cases, mooncake
from kv_patches.verify.harness.stores.cases import ASYNC_LOADS, FIRST, IN_ORDER, TEXT, prepare
from kv_patches.verify.harness.stores.client import ScriptedMooncake
from tests.ut.simulation.stock_limits import WHOLE_PROMPTS, before

IS_ASCEND = importlib.util.find_spec("vllm_ascend") is not None
if IS_ASCEND:
    from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation as Store
elif mooncake.IS_REGISTERED:
    Store = mooncake.MooncakeStoreSimulation
else:
    pytest.skip("this release has no store connector", allow_module_level=True)

HYBRID = replace(IN_ORDER, windows=(None, 6))
OVERLAPPING = replace(IN_ORDER, async_scheduling=True)
needs_groups = pytest.mark.skipif(before("0.22"), reason="this release's store has one cache group")
loads_in_the_step = pytest.mark.skipif(not IS_ASCEND, reason="only vllm-ascend's store loads synchronously")
bounded_by_the_patch = pytest.mark.skipif(not before("0.34"), reason="the connector bounds its own lookups")


def test_a_request_resumes_right_after_a_cache_reset():
    cases.reset_while_running(Store)


def test_a_stored_prompt_still_gets_its_logprobs():
    cases.prompt_logprobs_of_a_stored_prompt(Store)


def test_a_request_that_is_preempted_during_its_save_stores_only_its_own_kv():
    cases.preemption_during_a_save(Store)


@pytest.mark.parametrize("leaves_after", range(1, 7))
def test_a_client_may_leave_at_any_point_of_its_load(leaves_after):
    job = Job("b", TEXT[:13], 4, arrives=12, aborts=12 + leaves_after)
    assert prepare(Store, IN_ORDER, FIRST, job, ticks=(3,), extra=ASYNC_LOADS).run().loaded_blocks


def test_a_client_may_leave_during_another_connectors_load():
    job = Job("a", TEXT[:13], 4, Transfers(Load(12, ticks=(4,))), aborts=2)
    prepare(Store, IN_ORDER, job, beside_peer=True).run()


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("extra", [(), ASYNC_LOADS], ids=["default", "async-loads"])
@pytest.mark.parametrize(
    "setup", [OVERLAPPING, pytest.param(HYBRID, marks=needs_groups)], ids=["full", "hybrid"]
)
def test_a_failed_load_ends_as_the_policy_says(setup, extra, policy):
    done = cases.failed_load(Store, setup, policy=policy, extra=extra)
    assert done.errors == ({"b"} if policy == "fail" else set())


def test_a_load_that_raises_is_reported_and_the_next_one_runs():
    jobs = FIRST, Job("b", TEXT[:13], 2, arrives=8), Job("c", TEXT[:11], 2, arrives=20)
    simulation = prepare(Store, IN_ORDER, *jobs, extra=ASYNC_LOADS)

    def spoil(build, scheduler_output):
        metadata = build(scheduler_output)
        for job in metadata.requests:
            if job.req_id == "b" and job.load_spec:
                job.block_hashes = 1
        return metadata

    wrap(simulation.cache, "build_connector_meta", spoil)
    assert simulation.run().loaded_blocks == 2


def stall_gets(simulation, monkeypatch, sleep):
    store = simulation.store
    store.stalled_reads = []
    monkeypatch.setattr(late_gets, "time", SimpleNamespace(monotonic=lambda: store.stalled_s, sleep=sleep))


@needs_groups
def test_a_hybrid_models_get_that_times_out_holds_up_its_own_load_and_no_other(monkeypatch):
    jobs = FIRST, Job("b", TEXT[:11], 1, arrives=8), Job("c", TEXT[:10], 1, arrives=14)
    with prepare(Store, HYBRID, *jobs, policy="fail", extra=ASYNC_LOADS, ticks=(0,)) as simulation:
        is_back = threading.Event()
        stall_gets(simulation, monkeypatch, lambda seconds: is_back.wait(30))
        while simulation.tick < 13:
            simulation.step()
        is_held = "b" in simulation.server.core.scheduler.requests
        simulation.store.stalled_reads = None
        while simulation.tick < 24:
            simulation.step()
        is_served = simulation.clients[2].done
        is_back.set()
        for thread in threading.enumerate():
            if thread.name == "kv-patches-late-get":
                thread.join(30)
        assert (simulation.run().errors, is_served, is_held) == ({"b"}, True, True)


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_get_that_lands_after_its_timeout_spoils_no_request_and_its_blocks_return(policy, monkeypatch):
    """The last request would run in the load's blocks. The path is still stalled at the first repeat."""
    jobs = FIRST, Job("b", TEXT[:9], 1, arrives=8), Job("c", TEXT[20:33], 6, arrives=14)
    with prepare(
        Store, replace(IN_ORDER, pool=5), *jobs, policy=policy, extra=ASYNC_LOADS, ticks=(0,)
    ) as simulation:
        sleeps, is_back = [], threading.Event()
        stall_gets(
            simulation,
            monkeypatch,
            lambda seconds: sleeps.append(seconds) or len(sleeps) == 1 or is_back.wait(30),
        )
        while simulation.tick < 17:
            simulation.step()
        assert simulation.store.stalled_reads
        simulation.store.end_stall()
        is_back.set()
        for thread in threading.enumerate():
            if thread.name == "kv-patches-late-get":
                thread.join(30)
        assert simulation.run().errors == ({"b"} if policy == "fail" else set())


@loads_in_the_step
def test_a_step_whose_get_has_timed_out_waits_until_a_repeat_of_it_has_ended(monkeypatch):
    jobs = FIRST, Job("b", TEXT[:9], 1, arrives=8), Job("c", TEXT[20:33], 6, arrives=10)
    with prepare(Store, replace(IN_ORDER, pool=5), *jobs, policy="fail", ticks=(0,)) as simulation:
        store = simulation.store
        stall_gets(simulation, monkeypatch, lambda seconds: store.stalled_s >= 180 and store.end_stall())
        while simulation.tick < 13:
            simulation.step()
        store.end_stall()
        assert simulation.run().errors == {"b"}


def test_nothing_that_rests_on_another_connectors_failed_load_is_stored():
    cases.failed_load_of_another_connector(Store)


def test_nothing_is_stored_by_a_request_that_shares_the_blocks_of_a_failed_load():
    loader = Job("a", TEXT[:13], 2, Transfers(Load(8, sync=True, fails_on=(0,))))
    setup = replace(OVERLAPPING, prefix_caching=True)
    prepare(Store, setup, loader, Job("b", TEXT[:21], 2), beside_peer=True, ticks=(0,)).run()


@loads_in_the_step
@pytest.mark.skipif(
    not before("0.34"), reason="its PP stages meet at start-up, and the simulation's take turns"
)
def test_a_later_stage_stores_nothing_from_a_load_that_failed_on_the_first():
    def fail_first_stage(get, store, keys, buffers, sizes):
        return [-1] * len(keys) if "@pp_rank:0" in keys[0] else get(keys, buffers, sizes)

    setup = replace(IN_ORDER, pp=2, **WHOLE_PROMPTS)
    with wrap(ScriptedMooncake, "batch_get_into_multi_buffers", fail_first_stage):
        done = prepare(Store, setup, FIRST, Job("b", TEXT[:21], 2, arrives=8), ticks=(0,)).run()
    assert done.loaded_blocks == 2


@loads_in_the_step
def test_a_save_that_awaits_its_verdict_does_not_outlive_a_sleep():
    with prepare(Store, IN_ORDER, FIRST, Job("b", TEXT[:21], 1, arrives=8), ticks=(0,)) as simulation:
        while not simulation.clients[1].done:
            simulation.step()
        simulation.server.core.reset_prefix_cache()
        for _, layer in simulation.workers[0][1]:
            layer.cache[:] = 0
        assert simulation.run().loaded_blocks == 2


@pytest.mark.skipif(IS_ASCEND and not before("0.28"), reason="there a step that loads saves nothing")
@pytest.mark.parametrize("setup", [IN_ORDER, OVERLAPPING], ids=["in-order", "overlapping"])
def test_what_follows_a_hit_is_stored_though_the_request_ends_at_once(setup):
    # The last request takes the blocks that the second has just freed.
    jobs = FIRST, Job("b", TEXT[:21], 1, arrives=8), Job("c", TEXT[20:23], 1, arrives=9)
    done = prepare(Store, replace(setup, pool=6), *jobs, ticks=(0,)).run()
    assert (done.loaded_blocks, len(done.store.values)) == (2, 5)


def test_a_consumer_loads_again_when_it_resumes():
    prompts = TEXT[:9], TEXT[20:29]
    stored = prepare(Store, IN_ORDER, *(Job(f"p{each[0]}", each, 1) for each in prompts)).run().store.values
    jobs = [Job(f"d{each[0]}", each, 8) for each in prompts]
    extra = (("consumer_is_to_load" if before("0.34") else "enable_lookup", True),)
    consumer = prepare(Store, replace(IN_ORDER, pool=6), *jobs, role="kv_consumer", extra=extra)
    consumer.store.values = dict(stored)
    assert consumer.run().preemptions
    assert consumer.loaded_blocks > len(stored)


@needs_groups
def test_a_prompt_that_is_stored_to_its_last_token_is_answered_rightly_by_a_window():
    first, again = Job("a", TEXT[:16], 2), Job("b", TEXT[:16], 2, arrives=10)
    assert prepare(Store, HYBRID, first, again).run().loaded_blocks


@needs_groups
@loads_in_the_step
@pytest.mark.parametrize("extra", [(), ASYNC_LOADS], ids=["default", "async-loads"])
@pytest.mark.parametrize(("window", "hit"), [(4, 15), (5, 12), (6, 15), (8, 15), (9, 12)])
def test_a_whole_hit_loses_a_block_only_if_its_last_token_would_read_outside_the_window(window, hit, extra):
    setup = replace(IN_ORDER, windows=(None, window))
    jobs = Job("a", TEXT[:16], 2), Job("b", TEXT[:16], 2, arrives=10)
    simulation, hits = prepare(Store, setup, *jobs, extra=extra), []

    def admit(inner, request, blocks, num_external_tokens):
        hits.append(num_external_tokens)
        inner(request, blocks, num_external_tokens)

    wrap(simulation.cache, "update_state_after_alloc", admit)
    simulation.run()
    assert max(hits) == hit


@pytest.mark.skipif(before("0.23"), reason="the simulation has no prefix caching of Mamba states there")
def test_a_mamba_state_from_within_a_block_is_not_stored_for_its_end():
    session = Job("a", TEXT[:4], 3, later_chunks=(TEXT[4:10],))
    assert (
        prepare(Store, replace(IN_ORDER, recurrent=True, prefix_caching=True), session).run().checked_blocks
    )


@pytest.mark.skipif(IS_ASCEND or before("0.23") or not before("0.27"), reason="these keys do not collide")
@pytest.mark.parametrize(("ranks", "hit"), [(8, 8), (16, 0)])
def test_ranks_that_share_a_kv_head_load_no_mamba_state(ranks, hit, monkeypatch):
    worker = importlib.import_module(releases.WORKER_MODULE)
    monkeypatch.setattr(worker, "get_tensor_model_parallel_world_size", lambda: ranks)
    monkeypatch.setattr(ScriptedMooncake, "batch_is_exist", lambda store, keys: [1] * len(keys))
    with prepare(Store, replace(IN_ORDER, recurrent=True, prefix_caching=True)) as simulation:
        request = engine.make_request(simulation.setup, "a", TEXT[:9], 1)
        assert simulation.cache.get_num_new_matched_tokens(request, 0)[0] == hit


@pytest.mark.skipif(IS_ASCEND or not before("0.24"), reason="each DCP rank stores all of its blocks")
def test_dcp_ranks_that_share_a_kv_head_load_nothing(monkeypatch):
    """Each would have put only every second block of its own, so that the other rank's load always fails."""
    worker = importlib.import_module(releases.WORKER_MODULE)
    monkeypatch.setattr(worker, "get_tensor_model_parallel_world_size", lambda: 16)
    monkeypatch.setattr(worker, "get_dcp_group", lambda: SimpleNamespace(world_size=2, rank_in_group=0))
    monkeypatch.setattr(ScriptedMooncake, "batch_is_exist", lambda store, keys: [1] * len(keys))
    with prepare(Store, IN_ORDER) as simulation:
        request = engine.make_request(simulation.setup, "a", TEXT[:9], 1)
        assert simulation.cache.get_num_new_matched_tokens(request, 0)[0] == 0


def test_a_prompt_of_embeddings_is_planned_like_any_other():
    with prepare(Store, IN_ORDER) as simulation:
        request = engine.make_request(simulation.setup, "a", [0] * 9, 1, prompt_embeds=torch.ones(9, 4))
        request.prompt_token_ids = None
        simulation.scheduler.add_request(request)
        [save] = simulation.scheduler.schedule().kv_connector_metadata.requests
        assert (save.can_save, save.token_len_chunk) == (True, 8)


@needs_groups
@pytest.mark.skipif(not IS_ASCEND, reason="vLLM's store keeps such blocks, which this pool is too small for")
def test_a_block_that_leaves_its_window_under_a_slow_save_is_not_stored_with_other_kv():
    setup = replace(HYBRID, token_budget=4, pool=14)
    assert prepare(Store, setup, Job("a", TEXT[:37], 2), ticks=(3,)).run().checked_blocks


@bounded_by_the_patch
def test_steps_go_on_while_the_store_is_frozen():
    cases.frozen_store(Store)


@bounded_by_the_patch
def test_a_late_answer_is_not_taken_for_that_of_the_next_lookup():
    with prepare(Store, IN_ORDER, FIRST, extra=(("lookup_timeout_s", 60),)) as simulation:
        simulation.run()
        socket = simulation.cache.connector_scheduler.client.socket
        socket._seconds = 0.01
        simulation.store.thawed.clear()
        simulation.serve([Job("late", TEXT[:10], 1)])
        simulation.store.thawed.set()
        socket._seconds = 60
        assert socket.poll(60_000)
        simulation.serve([Job("other", TEXT[20:30], 1)])
        assert not simulation.loaded_blocks
        assert simulation.serve([Job("again", TEXT[:10], 1)]).loaded_blocks == 2


def test_a_store_that_is_slow_to_fail_is_left_alone_and_then_used_again(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(outages, "time", clock)
    look_up = ScriptedMooncake.batch_is_exist

    def slow_without_master(store, keys):
        clock.now += 4.4 * (not store.has_master)
        return look_up(store, keys)

    monkeypatch.setattr(ScriptedMooncake, "batch_is_exist", slow_without_master)
    jobs = [Job(f"r{start}", TEXT[start : start + 9], 1, arrives=start) for start in range(6)]
    with prepare(Store, IN_ORDER, *jobs) as simulation:
        simulation.outage = range(10_000)
        assert simulation.run().store.lookups == 1
        simulation.outage, clock.now = range(0), clock.now + lookups.PAUSE_SECONDS
        assert len(simulation.serve([FIRST]).store.values) == 2


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(2, 2), ("2.5", 2.5), (0, 1), (-1, 1), ("soon", 1), (None, 1), (True, 1), ("nan", 1)],
)
def test_a_lookup_timeout_that_is_no_positive_number_is_named_and_replaced(given, seconds, log):
    assert lookups.timeout({"lookup_timeout_s": given}) == seconds
    assert ("lookup_timeout_s must be a positive number" in log.text) == (seconds == 1)


def test_a_worker_without_the_package_can_read_every_step():
    simulation = prepare(Store, OVERLAPPING, FIRST, Job("b", TEXT[:21], 2, arrives=8))
    texts = set()

    def read(run, step, batch):
        texts.update(
            value for _, value, _ in pickletools.genops(pickle.dumps(batch)) if isinstance(value, str)
        )
        return run(step, batch)

    wrap(simulation.server.executor, "around_step", read)
    assert simulation.run().loaded_blocks
    assert not [text for text in texts if text.startswith("kv_patches.")]


@loads_in_the_step
@pytest.mark.skipif(before("0.23"), reason="the scheduler takes no load for such a model")
def test_a_synchronous_load_waits_for_the_zeroing_of_its_blocks():
    """The zeroing is queued on the model's stream, behind the step before. A get is on no stream."""
    setup, calls = replace(IN_ORDER, recurrent=True, prefix_caching=True), []
    run = prepare(Store, setup, FIRST, Job("b", TEXT[:9], 1, arrives=8), resets=(6,))
    wrap(run.workers[0][0], "start_load_kv", lambda start: (calls.append("step"), start()))
    wrap(run.store, "batch_get_into_multi_buffers", lambda get, *args: calls.append("get") or get(*args))
    with wrap(device.Stream, "synchronize", lambda wait, stream: calls.append("wait")):
        run.run()
    assert calls[calls.index("get") - 1] == "wait"
