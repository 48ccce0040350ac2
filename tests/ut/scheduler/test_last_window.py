"""A load of the whole prompt into a model with a sliding window, through a connector that knows no better."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.engine import proved
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import simulate

pytestmark = pytest.mark.patch("worker.failed-loads")


def loaded(length, policy="fail", windows=(None, 6), **load):
    setup = Setup(windows=windows, transfer=peer.transfer(policy=policy))
    return simulate(setup, job("a", length, 3, Transfers(Load(length, **load)))).loaded["a"]


@pytest.mark.parametrize("windows", [(6,), (None, 6)])
def test_only_a_prompt_whose_last_token_would_read_the_null_block_is_computed_again(windows):
    # Position 12 reads from 7 on, which is in the second block. Position 13 reads from the third.
    assert [loaded(length, windows=windows) for length in (12, 13, 14, 15)] == [11, 0, 13, 14]


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_it_is_not_loaded_a_second_time(policy):
    assert loaded(13, policy, again=True) == 0


def test_it_is_computed_with_a_connector_that_the_package_does_not_know(monkeypatch):
    monkeypatch.setattr(proved, "DECLINED", set())
    assert loaded(13) == 0
