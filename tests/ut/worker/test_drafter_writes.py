"""A step's output must not reach the scheduler while the draft model's writes are still queued."""

import importlib.util
from types import SimpleNamespace

import pytest

pytest.importorskip("vllm.v1.worker.gpu.model_runner")

from kv_patches.runtime import wrap
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server import device, drafter
from kv_patches.verify.harness.simulation import prepare

pytestmark = [
    pytest.mark.patch("worker.block-ownership"),
    pytest.mark.skipif(
        bool(importlib.util.find_spec("vllm_ascend")), reason="it patches this runner for an NPU"
    ),
]


@pytest.fixture
def drafts(monkeypatch):
    """Counts the draft model's passes. One is done only when the host has waited for something behind it."""
    drafts = SimpleNamespace(queued=0, done=0)
    stock = drafter.Speculator.propose

    def propose(*args, **kwargs):
        drafts.queued += 1
        return stock(*args, **kwargs)

    def follow_main_stream(stream, other):
        stream.behind = drafts.queued

    def record(event, stream=None):
        event.behind = getattr(stream, "behind", drafts.queued)

    def wait_on_host(awaited):
        drafts.done = max(drafts.done, getattr(awaited, "behind", drafts.queued))

    monkeypatch.setattr(drafter.Speculator, "propose", propose)
    monkeypatch.setattr(device.Stream, "wait_stream", follow_main_stream)
    monkeypatch.setattr(device.Event, "record", record)
    monkeypatch.setattr(device.Event, "synchronize", wait_on_host)
    return drafts


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_prefill_is_handed_off_only_when_the_draft_model_has_written_its_kv(drafts, async_scheduling):
    transfer = peer.transfer("kv_producer")
    setup = Setup(v2_runner=True, draft_tokens=2, async_scheduling=async_scheduling, transfer=transfer)
    run, at_hand_off = prepare(setup, job("a", 9, 1, peer.HAND_OFF)), []

    def hand_off(finish):
        at_hand_off.append((drafts.queued, drafts.done))
        return finish()

    wrap(run.scheduler.connector, "request_finished_all_groups", hand_off)
    run.run()
    assert at_hand_off[0] == (1, 1)
