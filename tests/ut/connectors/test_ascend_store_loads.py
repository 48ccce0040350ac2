"""An abort during a load, on both halves of the real AscendStoreConnector. Lookup and I/O are scripted."""

import pytest

from kv_patches.connectors.ascend_store.loads import PATCH
from kv_patches.runtime.assessment import State, assess
from kv_patches.runtime.build import Build

if assess(PATCH, Build.installed()).state is not State.APPLIED:
    pytest.skip("needs a vllm-ascend whose store filters its reports", allow_module_level=True)

from kv_patches.verify.harness import peer
from kv_patches.verify.harness.ascend_store import POOL, AscendStoreServer, scripted_store, store
from kv_patches.verify.harness.engine import free_blocks


@pytest.fixture(autouse=True)
def scripted():
    with scripted_store():
        yield


@pytest.mark.parametrize("busy", [False, True])
def test_the_stores_own_load_keeps_its_blocks_until_it_ends_and_no_longer(busy):
    server = AscendStoreServer(store("kv_both", load_async=True), busy)
    server.load()
    server.abort("a")
    for _ in range(3):
        server.step()
    assert free_blocks(server.scheduler) == POOL - 4
    server.end_load()
    assert server.is_drained()


def test_an_abort_between_the_load_and_the_first_step_frees_the_blocks():
    server = AscendStoreServer(store("kv_both", load_async=True), busy=False)
    server.load()
    server.end_load()
    server.abort("a")
    server.step()
    assert server.is_drained()


def test_a_loaded_request_that_has_run_is_still_held_for_its_save():
    server = AscendStoreServer(store("kv_both", load_async=True), busy=False)
    server.load()
    server.end_load()
    server.step()
    assert server.scheduler.requests["a"].is_finished()
    server.step()
    assert server.is_drained()


def test_the_load_of_another_connector_waits_for_no_save():
    children = [peer.transfer("kv_consumer"), store("kv_consumer", consumer_is_to_put=True)]
    both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    server = AscendStoreServer({**both, "kv_role": "kv_consumer"}, busy=True)
    server.scheduler.connector._connectors[0].peer.scripts["a"] = peer.Transfers(peer.Load(79))
    server.load()
    server.abort("a")
    server.step()
    assert free_blocks(server.scheduler) == POOL - 5
    server.step(pulled={"a"})
    assert server.is_drained()
