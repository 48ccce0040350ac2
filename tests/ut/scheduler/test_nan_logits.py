"""NaN from the forward pass, on the real schedulers and runners."""

import importlib.util
from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness import engine, peer, schedulers, simulation
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job, job
from kv_patches.verify.harness.nans import overflow_after, run_failing
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.server import model

pytestmark = pytest.mark.patch("worker.nan-logits")
TEXT = tuple(range(10, 50))
CACHING = Setup(prefix_caching=True)
IS_ASCEND = importlib.util.find_spec("vllm_ascend") is not None
BOTH_RUNNERS = engine.HAS_V1_RUNNER and not IS_ASCEND
with_drafts = pytest.mark.skipif(IS_ASCEND, reason="vllm-ascend breaks the drafts of vLLM's own runner")
on_each_runner = pytest.mark.parametrize("v2_runner", [False, True] if BOTH_RUNNERS else [False])
with_and_without_overlap = pytest.mark.parametrize("async_scheduling", [False, True])


def prepare(setup, *jobs, scheduler=None):
    """It has vLLM's runner, since vllm-ascend's V1 runner does not count NaNs."""
    variants = schedulers.variants()
    return simulation.prepare(replace(variants[scheduler or next(iter(variants))](setup), npu=False), *jobs)


@on_each_runner
@with_and_without_overlap
def test_only_the_requests_that_read_a_nan_fail(async_scheduling, v2_runner):
    jobs = (
        Job("overflows", TEXT[:17], 3),
        Job("shares the nan", TEXT[:18], 3),
        Job("shares sound blocks", (*TEXT[:8], 1, 2, 3), 6),
        job("apart", 9, 6),
    )
    setup = replace(CACHING, async_scheduling=async_scheduling, v2_runner=v2_runner)
    with overflow_after(TEXT[:10]):
        run_failing(prepare(setup, *jobs), "overflows", "shares the nan")


@pytest.mark.parametrize("name", schedulers.variants())
def test_each_scheduler_ends_an_answer_at_its_first_nan(name):
    asks = Job("a", TEXT[:6], 9)
    with overflow_after((*asks.prompt, *asks.alone()[:4])):
        done = run_failing(prepare(CACHING, asks, job("b", 9, 9), scheduler=name), "a")
    assert done.clients[0].stream == asks.alone()[:4]


@pytest.mark.parametrize(
    ("setup", "aborts"),
    [(CACHING, None), (CACHING, 1), (replace(CACHING, windows=(None, 6), token_budget=8), None)],
    ids=["failed", "aborted in flight", "behind a window"],
)
def test_a_retry_does_not_read_the_nan_of_a_passing_fault(setup, aborts):
    with overflow_after(TEXT[:2]):
        server = run_failing(prepare(setup, Job("a", TEXT[:21], 3, aborts=aborts)), *"a" * (not aborts))
    with overflow_after():
        assert not server.serve([Job("retry", TEXT[:21], 3)]).errors


@on_each_runner
@with_and_without_overlap
@with_drafts
def test_with_drafts_the_request_that_fails_is_the_one_whose_row_has_the_nan(async_scheduling, v2_runner):
    jobs = [job(name, 7, 12) for name in "abcd"]
    setup = Setup(draft_tokens=2, async_scheduling=async_scheduling, v2_runner=v2_runner)
    for asks in jobs[0], jobs[3]:
        with overflow_after((*asks.prompt, *asks.alone()[:5])):
            run_failing(prepare(setup, *jobs), asks.name)


@on_each_runner
@with_drafts
def test_a_nan_after_a_rejected_draft_fails_nothing(v2_runner):
    asks = job("a", 7, 24)
    answer = asks.alone()
    wrong_drafts = [(*asks.prompt, *answer[:at], (token + 1) % 100) for at, token in enumerate(answer)]
    with overflow_after(*wrong_drafts):
        server = prepare(Setup(draft_tokens=2, v2_runner=v2_runner), asks, job("b", 7, 24))
        [(_, layer)], rejected = server.peer.layers[0], []
        server._check_blocks = lambda: rejected.append((layer.cache != layer.cache).any())
        run_failing(server)
    assert any(rejected)


@with_and_without_overlap
def test_a_nan_from_a_failed_load_is_computed_again(async_scheduling, monkeypatch):
    load = model.Attention.load

    def leave_nans(layer, table, positions, chain):
        load(layer, table, positions, chain)
        layer.cache[table[1]] = float("nan")

    monkeypatch.setattr(model.Attention, "load", leave_nans)
    damaged = job("a", 13, 4, Transfers(Load(8, sync=True, fails_on=(0,))))
    setup = replace(CACHING, async_scheduling=async_scheduling, transfer=peer.transfer())
    with overflow_after(TEXT[:3]):
        run_failing(prepare(setup, damaged, Job("overflows", TEXT[:9], 1)), "overflows")
