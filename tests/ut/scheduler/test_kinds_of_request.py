"""Seeds, images and adapters come through a dropped output, a failed load and a skipped step unchanged."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.verify.harness import peer, schedulers
from kv_patches.verify.harness.engine import HAS_V1_RUNNER, Setup
from kv_patches.verify.harness.jobs import Sampling, job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.server import media
from kv_patches.verify.harness.server.answers import VOCABULARY, Image
from kv_patches.verify.harness.simulation import prepare, simulate

PREFILL_SERVER = peer.transfer("kv_producer")
SEEDED = Sampling(7)
v1_runner = pytest.mark.skipif(not HAS_V1_RUNNER, reason="the V2 runner gets a request anew when it resumes")


def test_a_seed_and_its_penalties_each_change_the_answer():
    kinds = [None, SEEDED, Sampling(8), Sampling(7, penalties=True)]
    run = simulate(
        Setup(), *(job(str(at), 0, 8, prompt=(1, 2, 3), sampling=each) for at, each in enumerate(kinds))
    )
    assert len({tuple(client.stream) for client in run.clients}) == len(kinds)


def test_an_image_its_grid_and_an_adapter_each_change_the_answer():
    plain = job("a", 8, 3).with_images(Image(1, 6, content=0))
    others = [
        plain.with_images(Image(1, 6, content=1)),
        plain.with_images(Image(1, 6, 0, width=3)),
        replace(plain, adapter=1),
    ]
    jobs = [replace(each, name=str(at)) for at, each in enumerate([plain, *others])]
    run = simulate(Setup(encoder_cache=6, mrope=True, max_loras=1, prefix_caching=True), *jobs)
    assert len({tuple(client.stream) for client in run.clients}) == len(jobs)


@pytest.mark.parametrize("settings", [{}, {"pp": 2}, {"v2_runner": True}], ids=str)
@pytest.mark.parametrize("pool", [3, 4], ids=["its first token", "a later token"])
def test_a_seeded_request_gets_back_the_draw_of_a_dropped_output(settings, pool):
    jobs = job("a", 8 if pool == 3 else 6, 5), job("b", 4 if pool == 3 else 6, 5, sampling=SEEDED)
    assert simulate(Setup(pool=pool, transfer=PREFILL_SERVER, **settings), *jobs).preemptions


@v1_runner
def test_a_seeded_prefill_leg_gets_its_draw_back_on_a_server_with_drafts():
    legs = [job(name, 6, 1, peer.HAND_OFF, sampling=Sampling(seed)) for seed, name in enumerate("abc")]
    assert simulate(Setup(draft_tokens=1, transfer=PREFILL_SERVER), *legs, resets=(1,)).preemptions


@pytest.mark.parametrize("is_async", [False, True])
def test_a_seeded_request_gets_back_what_it_drew_from_a_failed_load(is_async):
    failing = Transfers(Load(4, sync=True, fails_on=(0,)))
    assert simulate(Setup(async_scheduling=is_async), job("a", 6, 5, failing, sampling=SEEDED)).peer.failed


@pytest.mark.patch("scheduler.streaming-input")
def test_a_seeded_session_gets_back_what_it_drew_past_the_end_of_a_turn():
    simulate(
        Setup(),
        job(
            "a", 5, 4, later_chunks=((1, 2, 3), (4,), (5, 6)), stops=tuple(range(VOCABULARY)), sampling=SEEDED
        ),
    )


def preempted_before_its_first_token(mrope):
    """The reset also empties the encoder cache, as a pause does."""
    with_image = job("a", 8, 4).with_images(Image(1, 4, content=0))
    simulation = prepare(Setup(pp=2, encoder_cache=4, mrope=mrope), with_image, resets=(1,))
    wrap(
        simulation.server.core,
        "reset_prefix_cache",
        lambda reset: (reset(), simulation.server.core.reset_encoder_cache()),
    )
    return simulation


@pytest.mark.parametrize("mrope", [False, True])
def test_a_request_that_resumes_with_pp_still_has_its_image(mrope):
    assert preempted_before_its_first_token(mrope).run().preemptions


@v1_runner
def test_an_image_in_shared_memory_is_sent_to_the_workers_once():
    def with_an_address(make, image):
        feature = make(image)
        feature.data["address"] = feature.data["grid"]
        return feature

    def note(schedule):
        batch = schedule()
        sent.extend(new.req_id for new in batch.scheduled_new_reqs)
        return batch

    simulation, sent = preempted_before_its_first_token(mrope=False), []
    with wrap(media, "feature", with_an_address), wrap(simulation.scheduler, "schedule", note):
        assert simulation.run().preemptions
    assert sent == ["a"]


@pytest.mark.parametrize("mrope", [False, True])
def test_an_image_that_a_failed_load_covered_is_encoded(mrope):
    loaded = job("a", 8, 3, Transfers(Load(7, sync=True, fails_on=(0,)))).with_images(Image(1, 4, content=0))
    assert simulate(Setup(encoder_cache=4, mrope=mrope), loaded).peer.failed


@v1_runner
def test_no_other_adapter_takes_the_place_of_a_request_that_waits_for_its_token():
    jobs = job("a", 4, 8, adapter=1), job("b", 4, 8, adapter=2, arrives=3)
    assert simulate(Setup(pp=2, max_loras=1), *jobs, resets=(2,)).preemptions


def test_a_seeded_session_whose_prompt_vllm_omni_replaces_draws_anew_in_each_turn():
    if not (omni := schedulers.variants().get("vllm-omni autoregressive")):
        pytest.skip("needs vllm-omni")

    def stream(is_async):
        session = job("a", 0, 1, prompt=(1, 2, 3), later_chunks=((1, 2, 3),) * 6, sampling=SEEDED)
        run = prepare(omni(Setup(async_scheduling=is_async)), session)
        if not (replace_prompt := getattr(run.scheduler, "_replace_streaming_session", None)):
            pytest.skip("this vllm-omni only extends a prompt")
        wrap(run.scheduler, "_update_request_as_session", lambda extend, *args: replace_prompt(*args))
        for _ in range(60):
            run.step()
        return run.clients[0].stream

    assert len(set(drawn := stream(is_async=True))) > 1
    assert drawn == stream(is_async=False)
