"""vllm-ascend's store with `use_layerwise`, on its own threads. `run` checks every answer."""

import threading
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm_ascend")

from vllm.config import ModelConfig

from kv_patches.connectors.ascend_store import releases
from kv_patches.runtime import wrap
from kv_patches.runtime.build import Build
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.stores.ascend import AscendStoreSimulation
from kv_patches.verify.harness.stores.cases import FIRST, IN_ORDER, TEXT, prepare
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.skipif(
    not (releases.KEYS_LAYERS.holds(Build.installed()) and before("0.28")),
    reason="Mooncake keeps no layer under a key of its own",
)
SECOND, THIRD = Job("b", TEXT[:21], 1, arrives=8), Job("c", TEXT[:23], 2, arrives=24)


class ByLayers(AscendStoreSimulation):
    """The scripted model has no attention layers that would call the connector."""

    def __init__(self, *args):
        with mock.patch.object(ModelConfig, "get_num_layers", return_value=1):
            super().__init__(*args)
        self.store._take_time = lambda: None
        [(self._connector, _)], self._saved = self.workers, threading.Semaphore(0)
        wrap(self._connector, "start_load_kv", self._load)
        wrap(self._connector, "wait_for_save", self._save)
        sender = self._connector.connector_worker.kv_send_thread
        wrap(sender, "_handle_request", lambda handle, job: (handle(job), self._saved.release()))
        wrap(sender, "add_request", lambda add, job: (add(job), self._saved.acquire(timeout=5)))

    def _load(self, start):
        start()
        self._connector.wait_for_layer_load("")

    def _save(self, wait):
        self._connector.save_kv_layer("", None, None)
        wait()

    def leak(self):
        return None

    def _start_thread(self, start, thread):
        start()

    def new_blocks(self):
        return ()


def server(*jobs, setup=IN_ORDER, **options):
    return prepare(ByLayers, setup, *jobs, resets=(6, 22), extra=(("use_layerwise", True),), **options)


def spoil_first_get(run, spoil):
    spoilers = [spoil]
    wrap(
        run.store, "batch_get_into_multi_buffers", lambda get, *args: (spoilers or [plain]).pop()(get, *args)
    )


def plain(get, *args):
    return get(*args)


def missing(get, keys, *spans):
    return [-704] * len(keys)


def raising(get, keys, *spans):
    raise RuntimeError("the store's client has failed")


def test_a_hit_is_loaded_and_what_follows_it_is_stored():
    assert server(FIRST, SECOND, THIRD, policy="fail").run().loaded_blocks == 2 + 5


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("spoil", [missing, raising])
def test_a_failed_get_spoils_neither_the_answer_nor_the_store(spoil, overlapping):
    run = server(FIRST, SECOND, THIRD, setup=replace(IN_ORDER, async_scheduling=overlapping))
    spoil_first_get(run, spoil)
    assert run.run().loaded_blocks
