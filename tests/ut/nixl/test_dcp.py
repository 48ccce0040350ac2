"""Hand-offs between NIXL servers with DCP. Expected values come from vLLM's slot mapping."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl import fleet as nixl
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.server.model import CacheKernel
from tests.ut.simulation.stock_limits import before

pytestmark = [
    pytest.mark.patch("worker.nixl-parameters"),
    pytest.mark.skipif(not before("0.29"), reason="the connector maps DCP itself"),
]
TOKENS = 30


class Layout(NamedTuple):
    tp: int
    dcp: int = 1
    interleave: int = 1
    block: int = 4

    def start(self, fleet, role):
        def with_dcp(make, setup):
            config = make(setup)
            config.parallel_config.decode_context_parallel_size = self.dcp
            config.parallel_config.cp_kv_cache_interleave_size = self.interleave
            return config

        takes_dcp = mock.patch.object(CacheKernel, "need_to_return_lse_for_decode", True, create=True)
        with wrap(engine, "make_config", with_dcp), takes_dcp:
            node = fleet.start(role, replace(nixl.SETUP, tp=self.tp, block_size=self.block, pool=32))
        node.server.executor.stages[0].worker.model_runner.dcp_world_size = 1  # The forward pass has no DCP.
        return node

    def slots(self, node, table):
        """Each token, with its place on each rank that has it."""
        for rank, cache in enumerate(node.server.executor.stages[0].model.stack[0].shards):
            own = [token for token in range(TOKENS) if token // self.interleave % self.dcp == rank % self.dcp]
            for index, token in enumerate(own):
                yield token, cache[table[index // self.block], 0, index % self.block]


@pytest.fixture(autouse=True)
def one_head_and_no_forward_pass():
    with mock.patch.object(ranks, "KV_HEADS", 1), mock.patch.object(ranks.ShardedAttention, "run"):
        yield


def outcome(theirs, ours, is_stock):
    with nixl.Fleet(real_library=False) as fleet:
        prefill, decode = theirs.start(fleet, "kv_producer"), ours.start(fleet, "kv_consumer")
        work, loads = job("a", TOKENS, 2), []
        hand_off = fleet.ask(prefill, work, nixl.REMOTE_DECODE).hand_off
        for token, slot in theirs.slots(prefill, hand_off["remote_block_ids"][0]):
            slot[:] = token + 1

        def look(accept, request):
            table = decode.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]
            is_right = all((slot == token + 1).all() for token, slot in ours.slots(decode, table))
            loads.append("loaded" if is_right else "wrong")
            accept(request)

        wrap(decode.scheduler, "_update_waiting_for_remote_kv", look)
        sent = {name: hand_off[name] for name in hand_off if not (is_stock and name.startswith("kv_patches"))}
        caller = fleet.ask(decode, work, sent)
        assert caller.done
        assert not caller.failed
        return loads[0] if loads else "computed"


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (Layout(2, 2), Layout(2, 2)),
        (Layout(2, 2, 4), Layout(2, 2, 4)),
        (Layout(2, interleave=4), Layout(4)),
    ],
)
def test_layouts_that_the_connector_pairs_rightly_are_loaded(theirs, ours, is_stock):
    assert outcome(theirs, ours, is_stock) == "loaded"


@pytest.mark.skipif(ranks.KEYS_APART, reason="the worker cannot rearrange the CPU's cache")
@pytest.mark.parametrize("is_stock", [False, True])
def test_smaller_blocks_with_the_same_dcp_are_loaded(is_stock):
    assert outcome(Layout(2, 2, block=2), Layout(2, 2), is_stock) == "loaded"


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (Layout(2), Layout(2, 2)),
        (Layout(2, 2), Layout(2)),
        (Layout(2, 2), Layout(4, 2)),
        (Layout(4, 2), Layout(2, 2)),
        (Layout(4, 2, 4), Layout(4, 4, 4)),
    ],
)
def test_another_dcp_is_computed(theirs, ours, is_stock):
    assert outcome(theirs, ours, is_stock) == "computed"


def test_another_interleave_is_computed_and_the_log_names_both(log):
    assert outcome(Layout(2, 2, 4), Layout(2, 2), is_stock=False) == "computed"
    assert "DCP 2 with interleave 4, and this one TP 2 and DCP 2 with interleave 1" in log.text
