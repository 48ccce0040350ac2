"""From vLLM 0.36, a worker that is restored from a checkpoint makes a new NIXL agent."""

import threading

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl.fleet import CONNECTOR
from tests.ut.nixl.steps import assert_load_failed, prefilled

pytestmark = [
    pytest.mark.patch("worker.nixl-peers"),
    pytest.mark.skipif("checkpoint_restore" not in dir(CONNECTOR), reason="this release has no checkpoints"),
]


def restore(node):
    """The connector's part of preparing and restoring in place."""
    for rank in node.server.executor.ranks:
        with rank.turn():
            rank.connector.unregister_kv_caches()
            rank.connector.checkpoint_prepare()
            rank.connector.checkpoint_restore()
            rank.connector.restore_kv_caches()


def prepared_on_startup(fleet):
    def make_config(inner):
        config = inner()
        config.model_config = engine.changed(config.model_config, checkpoint_prepare_on_startup=True)
        return config

    with wrap(engine, "make_config", make_config):
        node = fleet.start("kv_consumer")
    assert not hasattr(node.workers[0], "nixl_wrapper")
    return node


def test_a_worker_that_starts_without_an_agent_checks_leases_after_each_restore(fleet):
    prefill, rival, decode = (
        fleet.start("kv_producer"),
        fleet.start("kv_consumer"),
        prepared_on_startup(fleet),
    )
    for name in "ab":
        restore(decode)
        assert fleet.through(prefill, decode, job(name, 10, 4)).is_right
        request = prefilled(fleet, prefill, f"{name} twice")
        assert fleet.ask(rival, *request).is_right
        fleet.overwrite(prefill)
        assert_load_failed(fleet.ask(decode, *request))
    fleet.check_drained()


def test_a_restore_waits_for_every_handshake(fleet):
    prefill, decode = fleet.start("kv_producer"), fleet.start("kv_consumer")
    [worker], is_restored, order = decode.workers, threading.Event(), []
    wrap(worker, "_nixl_handshake", lambda inner: (order.append(is_restored.wait(0.5)), inner())[1])
    decode.send(*prefilled(fleet, prefill, "a"))
    while not worker._handshake_futures:
        decode.server.step()
    restore(decode)
    is_restored.set()
    assert order == [False]
    assert fleet.through(prefill, decode, job("b", 10, 4)).is_right
