"""The real scheduler half of a MoRIIO decode server."""

from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.connectors.moriio import releases
from kv_patches.runtime.build import Build
from kv_patches.verify.harness import engine
from kv_patches.verify.worker.moriio_loads import decode_server

pytestmark = pytest.mark.patch("worker.moriio-loads")
ADDRESS = "host:127.0.0.1,handshake:1,notify:1"
NAME = f"___prefill_addr_{ADDRESS}___decode_addr_{ADDRESS}_{32 * '0'}"
IS_FLAT = releases.HAS_ONE_TABLE.holds(Build.installed())


def send(server, blocks=(11, 12, 13), length=10, **more):
    params = {"do_remote_prefill": True, "transfer_id": "t", "remote_engine_id": "p", "remote_port": 1}
    params |= {"remote_host": "127.0.0.1", "remote_handshake_port": 1, "remote_notify_port": 1}
    params["remote_block_ids"] = list(blocks) if IS_FLAT else [list(blocks)]
    return server.add_request(
        NAME, range(length), 4, sampling={"extra_args": {"kv_transfer_params": params | more}}
    )


def first_step(server):
    """The tokens that it computes, and the read that its workers are given."""
    step = server.scheduler.schedule()
    return step.num_scheduled_tokens.get(NAME), step.kv_connector_metadata.reqs_to_recv.get(NAME)


@pytest.mark.parametrize("reads", [True, False])
def test_a_request_with_no_hand_off_computes_its_prompt(reads):
    server = decode_server(reads)
    server.add_request(NAME, range(10))
    assert first_step(server) == (10, None)


def test_a_preempted_request_computes_what_it_had_read():
    server = decode_server(async_scheduling=False)
    send(server)
    server.end_step(step := server.scheduler.schedule())
    assert step.num_scheduled_tokens == {NAME: 1}
    with mock.patch.object(server.scheduler.connector, "reset_cache"):
        server.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert first_step(server) == (11, None)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_hand_off_is_read_only_from_the_dp_rank_that_has_it(rank):
    server = decode_server()
    send(server, remote_dp_rank=rank, remote_dp_size=2)
    computed, read = first_step(server)
    is_lost = rank and releases.READS_DP_RANK_0.holds(Build.installed())
    assert (computed, read is None) == ((10, True) if is_lost else (1, False))


@pytest.mark.skipif(not IS_FLAT, reason="The connector pairs unequal lists itself")
def test_a_longer_hand_off_is_read_into_the_requests_own_blocks_and_a_shorter_one_is_computed():
    server = decode_server()
    send(server, blocks=(11, 12, 13, 14))
    computed, read = first_step(server)
    [own] = server.scheduler.kv_cache_manager.get_block_ids(NAME)
    assert (computed, read.local_block_ids, read.remote_block_ids) == (1, own, [11, 12, 13])
    server = decode_server()
    send(server, blocks=(11, 12))
    assert first_step(server) == (10, None)


@pytest.mark.skipif(not IS_FLAT, reason="The connector pairs unequal lists itself")
def test_a_hand_off_is_read_under_dcp_whose_blocks_have_more_tokens(monkeypatch):
    make_config = engine.make_config

    def with_dcp(setup):
        config = make_config(replace(setup, block_size=setup.block_size // 2))
        config.parallel_config.decode_context_parallel_size = 2
        return config

    monkeypatch.setattr(engine, "make_config", with_dcp)
    monkeypatch.setattr(
        engine, "attention_layer", lambda size, window, make=engine.attention_layer: make(size // 2, window)
    )
    server = decode_server(tp=2)
    send(server)
    computed, read = first_step(server)
    [own] = server.scheduler.kv_cache_manager.get_block_ids(NAME)
    assert (computed, read and (read.local_block_ids, read.remote_block_ids)) == (1, (own, [11, 12, 13]))
