from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server.core import _prometheus
from kv_patches.verify.harness.simulation import simulate
from kv_patches.verify.scheduler.negative_counter import FAILS_TO_LOAD, SETUP, load_after_a_preemption

pytestmark = pytest.mark.patch("scheduler.negative-counter")


@pytest.fixture
def counted():
    """The prompt tokens that the test has added in Prometheus, by their source."""

    def totals():
        by_source = _prometheus(SETUP.draft_tokens, False).counter_prompt_tokens_by_source
        return {source: counters[0]._value.get() for source, counters in by_source.items()}

    before = totals()
    return lambda: {source: total - before[source] for source, total in totals().items()}


def test_the_api_server_outlives_a_failed_load():
    assert simulate(SETUP, FAILS_TO_LOAD).errors == {"a"}


def test_a_load_that_failed_and_was_computed_counts_as_computed(counted):
    assert not simulate(replace(SETUP, transfer=peer.transfer(policy="recompute")), FAILS_TO_LOAD).errors
    assert counted() == {"local_compute": 13, "local_cache_hit": 0, "external_kv_transfer": 0}


def test_the_api_server_outlives_a_load_after_a_preemption(counted):
    assert load_after_a_preemption().preemptions == 1
    assert sum(counted().values()) == 13


def test_an_ordinary_load_is_counted_as_on_stock(counted):
    simulate(SETUP, job("a", 13, 1, peer.Transfers(peer.Load(8, sync=True))))
    assert counted() == {"local_compute": 5, "local_cache_hit": 0, "external_kv_transfer": 8}
