"""MooncakeStoreConnector's saves, on the real scheduler and both real halves of the connector."""

import collections
import pickle
import pickletools
import random
import time
from unittest import mock

import pytest

pytest.importorskip("vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store.connector")

import numpy
from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.store.connector import MooncakeStoreConnector
from vllm.v1.request import RequestStatus

from kv_patches.verify.harness.engine import Setup
from tests.ut.connectors.store_threads import STORE, Stall, store_server

pytestmark = pytest.mark.patch("worker.store-saves")
needs_groups = pytest.mark.skipif(
    not issubclass(MooncakeStoreConnector, SupportsHMA), reason="this release's store has one cache group"
)

MULTI = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"connectors": [STORE]},
}
each_stage = pytest.mark.parametrize("stage", ["before_lookup", "before_put"])


def stall_first_save(server, stage):
    setattr(server.client, stage, stall := Stall())
    server.step()
    assert stall.reached.wait(10)
    return stall


def assert_sound(server):
    assert server.drain(3)
    assert server.client.values
    assert server.wrong_keys() == []


@each_stage
@pytest.mark.parametrize("transfer", [STORE, MULTI], ids=["alone", "multi"])
@pytest.mark.parametrize("async_scheduling", [False, True], ids=["sync", "async"])
def test_a_preempted_request_stores_only_its_own_kv(stage, transfer, async_scheduling):
    with store_server(Setup(pool=4, async_scheduling=async_scheduling, transfer=transfer)) as server:
        first, victim = server.add(range(10, 13), 12), server.add(range(20, 28), 4)
        server.overtake(stall_first_save(server, stage), until=first.is_finished)
        assert_sound(server)
        assert victim.num_preemptions


@each_stage
def test_a_reset_request_stores_only_its_own_kv_and_is_freed(stage):
    with store_server(Setup(pool=6, async_scheduling=False, long_prefill_threshold=8)) as server:
        server.add(range(20, 40), 2)
        stall = stall_first_save(server, stage)
        server.scheduler.reset_prefix_cache(reset_running_requests=True)
        stall.end_soon()
        assert_sound(server)


@needs_groups
@each_stage
def test_blocks_that_leave_a_window_are_stored_only_before_their_reuse(stage):
    setup = Setup(pool=14, async_scheduling=False, windows=(None, 4), token_budget=8)
    with store_server(setup) as server:
        server.add(range(20, 60))
        stall_first_save(server, stage).end_soon()
        assert_sound(server)


@needs_groups
def test_a_save_that_is_tried_again_leaves_out_blocks_that_have_left_the_window():
    setup = Setup(pool=14, async_scheduling=False, windows=(None, 4), token_budget=8)
    with store_server(setup) as server:
        server.add(range(20, 60))
        server.client.has_master = False
        for _ in range(4):
            server.step()
        server.connector.connector_worker.kv_send_thread.request_queue.join()
        server.client.has_master = True
        assert_sound(server)


def test_a_load_into_freed_blocks_waits_for_the_put_that_reads_them():
    with store_server(Setup(pool=3, async_scheduling=False)) as server:
        server.add(range(10, 19))
        assert_sound(server)
        victim = server.add(range(20, 29), 3)
        stall = stall_first_save(server, "before_put")
        server.scheduler.reset_prefix_cache(reset_running_requests=True)
        server.abort(victim.request_id)
        loading = server.add(range(10, 19))
        stall.end_soon()
        server.step()
        assert loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        assert_sound(server)


def v2_runner(server):
    """As far as `update_requests` goes, in which it zeroes a step's new blocks."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    runner = object.__new__(GPUModelRunner)
    runner.kv_connector, runner.block_tables = server.runner_connector, mock.Mock()
    runner.kv_block_zeroer = mock.Mock(zero_block_ids=lambda blocks: server.cache[blocks[0]].zero_())
    counts = numpy.zeros(1, int)
    runner.req_states = mock.Mock(
        req_id_to_index=collections.defaultdict(int),
        num_computed_tokens_np=counts,
        num_computed_prefill_tokens=counts,
        prefill_len=mock.Mock(np=counts),
    )
    return runner


@pytest.mark.parametrize("transfer", [STORE, MULTI], ids=["alone", "multi"])
def test_the_v2_runner_zeroes_no_block_under_a_put(transfer):
    with store_server(Setup(pool=4, async_scheduling=False, transfer=transfer)) as server:
        runner = v2_runner(server)

        def zero_new_blocks(step):
            for [blocks] in filter(None, step.scheduled_cached_reqs.new_block_ids):
                step.new_block_ids_to_zero = blocks
            runner.update_requests(step)

        first, victim = server.add(range(10, 13), 12), server.add(range(20, 28), 4)
        server.before_step = zero_new_blocks
        server.overtake(stall_first_save(server, "before_put"), until=first.is_finished)
        assert_sound(server)
        assert victim.num_preemptions


def test_the_v2_runner_tells_a_connector_of_each_step_once():
    with store_server(Setup(pool=8, async_scheduling=False)) as server:
        told, steps = [], []
        server.connector.handle_preemptions = told.append
        runner = v2_runner(server)
        server.before_step = lambda step: (steps.append(step), runner.update_requests(step))
        server.add(range(20, 28), 3)
        assert_sound(server)
    assert told == [step.kv_connector_metadata for step in steps]


def test_no_step_waits_for_a_store_whose_master_has_gone():
    with store_server(Setup(pool=4, async_scheduling=False)) as server:
        server.client.has_master = False
        server.client.before_put = stall = Stall()
        _, victim = server.add(range(10, 13), 12), server.add(range(20, 28), 4)
        assert server.drain(3)
        assert victim.num_preemptions
        assert not stall.reached.is_set()


def test_no_step_waits_for_a_put_of_other_blocks():
    with store_server(Setup(pool=8, async_scheduling=False)) as server:
        server.add(range(20, 28))
        stall = stall_first_save(server, "before_put")
        other = server.add(range(10, 13), 12)
        while not other.is_finished():
            server.step()
        assert not server.client.values
        stall.end()
        assert_sound(server)
        assert len(server.client.values) == 2


@needs_groups
def test_a_worker_without_the_package_can_read_every_step():
    def check(step):
        texts = [value for _, value, _ in pickletools.genops(pickle.dumps(step)) if isinstance(value, str)]
        assert not [text for text in texts if text.partition(".")[0] == "kv_patches"]

    with store_server(Setup(pool=18, windows=(None, 4), token_budget=8)) as server:
        server.before_step = check
        server.add(range(20, 60))
        assert_sound(server)


@pytest.mark.parametrize("seed", range(12))
def test_a_starved_server_with_a_slow_store_stores_only_right_kv(seed):
    choose = random.Random(seed)
    has_groups = issubclass(MooncakeStoreConnector, SupportsHMA)
    setup = Setup(
        pool=20,
        async_scheduling=seed % 2 == 0,
        prefix_caching=seed % 4 < 2,
        windows=(None, 8) if has_groups and seed % 3 == 0 else (None,),
        long_prefill_threshold=choose.choice([6, 8]),
    )
    with store_server(setup) as server:
        server.client.before_lookup = server.client.before_put = lambda: time.sleep(0.002)
        for _ in range(12):
            first = choose.randrange(8) * 100
            server.add(range(first, first + choose.randrange(5, 26)), choose.randrange(1, 12))
            server.step()
            if choose.random() < 0.2:
                aborted = choose.choice(server.requests).request_id
                server.abort(aborted)
        assert_sound(server)
