"""Caches that make their keys from token ids. The simulation checks every answer, and LMCache's locks."""

from dataclasses import replace

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch

from kv_patches.runtime import wrap
from kv_patches.verify.harness.cache.lmcache import LMCacheSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import HIDDEN_SIZE, Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server import adapters
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.simulation import Scenario
from kv_patches.verify.worker.cache_keys import PROMPT, tokens_found
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.cache-keys")
scripted_lmcache = pytest.mark.skipif(not before("0.36"), reason="its connector needs the real package")

PLAIN = job("a", 13, 6)
RED, BLUE = replace(PLAIN, adapter=1), replace(PLAIN, adapter=2)
CAT, DOG = (PLAIN.with_images(Image(4, 4, content)) for content in (1, 2))
RED_CAT, BLUE_CAT = (each.with_images(Image(0, 4, 1)) for each in (RED, BLUE))


class ByAnswers(LMCacheSimulation):
    def new_blocks(self):
        return []  # A key with mixed ids does not say which KV belongs under it.


def run(first, second, prepare=lambda request: None, **setup):
    jobs = first, replace(second, name="b", arrives=16)
    simulation = ByAnswers(Scenario(Setup(max_loras=2, encoder_cache=16, **setup), jobs), CacheOptions())

    def add(inner, request):
        prepare(request)
        inner(request)

    wrap(simulation.scheduler, "add_request", add)
    return simulation.run()


@scripted_lmcache
@pytest.mark.parametrize(("first", "second"), [(RED, BLUE), (RED, PLAIN), (PLAIN, RED), (RED_CAT, BLUE_CAT)])
def test_no_request_loads_another_adapters_kv(first, second):
    assert run(first, second).loaded_blocks == 0


@scripted_lmcache
def test_another_image_shares_only_the_text_before_it():
    assert run(CAT, DOG).loaded_blocks == 1


@scripted_lmcache
@pytest.mark.parametrize("each", [PLAIN, RED, CAT, RED_CAT])
def test_a_request_loads_its_own_kv(each):
    assert run(each, each).loaded_blocks == 3


@scripted_lmcache
def test_a_plain_request_keeps_its_keys():
    [(worker, _)] = run(PLAIN, PLAIN).workers
    assert {PLAIN.prompt[:end] for end in (4, 8, 12)} <= worker.worker_adapter.values.keys()


@scripted_lmcache
def test_a_hit_in_the_prefix_cache_frees_the_locks_of_a_request_with_a_salt():
    def salt(request):
        request.cache_salt = "tenant"

    locks = run(RED, RED, salt, prefix_caching=True).locks
    assert list(locks.values()) == [0, 0, 0]


def embeddings(value):
    return {"prompt_embeds": torch.full((len(PROMPT), HIDDEN_SIZE), value)}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"cache_salt": "one"}, {"cache_salt": "other"}),
        ({"cache_salt": "adapter-1"}, {"lora_request": adapters.request(1)}),
        (embeddings(1.0), embeddings(2.0)),
        ({}, {"cache_salt": "one"}),
    ],
)
def test_another_server_finds_kv_only_for_the_same_salt_adapter_and_embeddings(one, other):
    assert (tokens_found(one, one), tokens_found(one, other)) == (8, 0)
