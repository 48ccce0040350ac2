"""A hybrid model's new blocks are zeroed, since an old recurrent state can read as NaN. A load's are not."""

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import prepare
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("scheduler.hybrid-hits")


def unzeroed(load, params=None, late_writes=False):
    """The places of the blocks that no step has zeroed, when a prompt of 18 tokens is first computed."""
    setup = Setup(recurrent=True, late_writes=late_writes, transfer=peer.transfer())
    run, zeroed, found = prepare(setup, job("a", 18, 3, Transfers(load))), set(), []

    def schedule(inner):
        batch = inner()
        zeroed.update(batch.new_block_ids_to_zero or ())
        if batch.num_scheduled_tokens:
            table = run.scheduler.kv_cache_manager.get_block_ids("a")[0]
            found.append([place for place, block in enumerate(table) if block not in zeroed])
        return batch

    def add(inner, request):
        request.kv_transfer_params = params
        inner(request)

    wrap(run.scheduler, "schedule", schedule)
    wrap(run.scheduler, "add_request", add)
    run.run()
    return found[0]


@pytest.mark.parametrize(("tokens", "blocks"), [(8, 2), (10, 3), (17, 5)])
def test_only_the_blocks_that_a_load_fills_are_not_zeroed(tokens, blocks):
    assert unzeroed(Load(tokens), late_writes=True) == list(range(blocks))


@pytest.mark.parametrize("load", [None, Load(10, fails_on=(0,)), Load(10, fails_on=(0,), fails_from=4)])
def test_every_block_that_is_computed_here_is_zeroed(load):
    assert unzeroed(load) == []


@pytest.mark.skipif(not before("0.26"), reason="the engine decides")
def test_a_last_block_that_smaller_blocks_fill_in_part_is_zeroed():
    assert unzeroed(Load(10), {"remote_block_size": 2}) == [0, 1]


@pytest.mark.skipif(not before("0.26"), reason="the engine decides")
def test_the_whole_blocks_of_a_sync_load_are_not_zeroed():
    assert unzeroed(Load(10, sync=True)) == [0, 1]
