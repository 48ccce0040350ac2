"""`LMCacheConnectorV1` with the package's real adapter on both sides. Its storage is scripted."""

import copy
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("lmcache")

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole

from kv_patches.runtime import wrap
from tests.ut.every_connector import rig
from tests.ut.every_connector.table import FAILING, QUIET, installed_rows

ROW = next(row for row in installed_rows().values() if row.name == "LMCacheConnectorV1")
FORWARD = SimpleNamespace(attn_metadata=object())


class Rank:
    """A worker that runs each step beside the scripted ranks. Its own loads find `found` chunks."""

    def __init__(self, seed, stages=1, found=99):
        self.run = rig.Run(replace(ROW, setup={"pp": stages}), seed)
        self.stored, self.loading_steps, self.failed, self._step = [], [], [], 0
        scheduler = self.run.scheduler
        config, kind = scheduler.vllm_config, type(scheduler.connector)
        self.connector = ROW.build(self.run, lambda: kind(config, KVConnectorRole.WORKER, None), config)
        adapter = self.connector._lmcache_engine
        vars(adapter).update(kv_caches={"layer": None}, device="cpu", num_layers=1)
        cache, self._found = adapter.lmcache_engine, found
        cache.store, cache.store_layer = self._store, self._store_layer
        cache.retrieve = lambda tokens, mask, **_: mask
        cache.retrieve_layer = self._retrieve_layer
        wrap(scheduler.connector, "build_connector_meta", self._run_step)

    def _store(self, tokens, **options):
        self.stored.append(tokens[0])

    def _store_layer(self, tokens, **options):
        yield
        self._store(tokens)
        yield

    def _retrieve_layer(self, tokens, mask, **options):
        from lmcache.inprocess.v1 import cache_engine

        cache = mock.MagicMock(num_layers=1)
        starts = range(int((~mask).sum()), len(tokens), 4)
        keys = [
            (at, at + 4, mock.Mock(cache_engine.CacheEngineKey, split_layers=lambda _: [0])) for at in starts
        ]
        cache.token_database.process_tokens.return_value = keys
        cache.storage_manager.contains.side_effect = [at < self._found for at in range(len(keys))]
        with mock.patch.object(cache_engine, "assert_layerwise_gpu_connector"):
            yield from cache_engine.LMCacheEngine.retrieve_layer(cache, tokens, mask, **options)

    def _run_step(self, build, scheduler_output):
        metadata, connector = build(scheduler_output), self.connector
        self._step += 1
        own = copy.deepcopy(metadata)
        for job in own.requests:
            job.token_ids = [self._step] * len(job.token_ids)  # So that a save shows which step it is from.
        if ROW.loads(own):
            self.loading_steps.append((self._step, own))
        connector.bind_connector_metadata(own)
        connector.start_load_kv(FORWARD)
        connector.wait_for_layer_load("layer")
        connector.save_kv_layer("layer", None, None)
        with mock.patch(f"{type(connector._lmcache_engine).__module__}.get_pp_group"):
            connector.wait_for_save()
        self.failed.append(connector.get_block_ids_with_load_errors())
        return metadata


@pytest.fixture(params=["whole", "by layer"])
def mode(request, monkeypatch):
    monkeypatch.setenv("LMCACHE_USE_LAYERWISE", str(request.param == "by layer"))


def test_a_rank_stores_nothing_of_a_step_in_which_another_ranks_load_fails(mode):
    rank = Rank(FAILING, stages=2)
    rank.run.run()
    assert rank.stored
    assert rank.loading_steps[0][0] not in rank.stored


def test_what_follows_a_sound_load_is_stored(mode):
    rank = Rank(QUIET, stages=2)
    rank.run.run()
    saving = {
        step
        for step, metadata in rank.loading_steps
        if any(
            job.save_spec.can_save and job.load_spec.lmcache_cached_tokens + 4 <= len(job.token_ids)
            for job in metadata.requests
            if job.load_spec
        )
    }
    assert saving
    assert saving <= set(rank.stored)
    assert not any(rank.failed)


@pytest.mark.parametrize("found", [0, 1])
def test_a_layerwise_load_reports_the_blocks_whose_chunks_have_gone(monkeypatch, found):
    monkeypatch.setenv("LMCACHE_USE_LAYERWISE", "True")
    rank = Rank(FAILING, found=found)
    rank.run.run()
    step, metadata = rank.loading_steps[0]
    blocks = torch.unique_consecutive(metadata.requests[0].slot_mapping // 4).tolist()
    assert rank.failed[step - 1] == set(blocks[found:2])
    assert step not in rank.stored
