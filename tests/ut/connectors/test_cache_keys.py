"""Caches that make their keys from token ids. The simulation checks every answer, and LMCache's locks."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch
from vllm.distributed.kv_transfer.kv_connector import factory
from vllm.lora.request import LoRARequest

from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.lmcache import LMCacheSimulation
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import HIDDEN_SIZE, Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.server import adapters, media
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.simulation import Scenario
from kv_patches.verify.harness.stores.simulation import stand_in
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
        ({"lora_request": adapters.request(1)}, {"lora_request": LoRARequest("adapter-1", 1, "elsewhere")}),
        (embeddings(1.0), embeddings(2.0)),
        ({}, {"cache_salt": "one"}),
    ],
)
def test_another_server_finds_kv_only_for_the_same_salt_adapter_and_embeddings(one, other):
    assert (tokens_found(one, one), tokens_found(one, other)) == (8, 0)


def scheduler_with(name, module, **parts):
    """vLLM's own class of that name, around a scripted `module` of the cache's package."""
    setup = Setup(max_loras=2, encoder_cache=16, transfer={"kv_connector": name, "kv_role": "kv_both"})
    with stand_in(module, SimpleNamespace(**parts)), mock.patch.object(factory, "supports_hma", bool):
        return setup, engine.make_scheduler(setup)


def test_flexkv_is_shown_other_token_ids_for_all_that_its_namespace_leaves_out():
    package = mock.Mock()
    setup, scheduler = scheduler_with(
        "FlexKVConnectorV1", "flexkv.integration.vllm.vllm_v1_adapter", FlexKVConnectorV1Impl=package
    )
    package().get_num_new_matched_tokens.return_value = 0, False

    def keys(**fields):
        """Those of its lookup and of its save."""
        request = engine.make_request(setup, "a", PROMPT, 1, **fields)
        scheduler.connector.get_num_new_matched_tokens(request, 0)
        scheduler.connector.request_finished(request, [])
        calls = package().get_num_new_matched_tokens, package().request_finished
        [key] = {tuple(each.call_args.args[0].all_token_ids[:8]) for each in calls}
        return key

    images = [{"mm_features": [media.feature(Image(4, 4, content))]} for content in (1, 2)]
    others = [*images, embeddings(1.0), embeddings(2.0), {"lora_request": adapters.request(1)}]
    assert keys() == keys(cache_salt="tenant") == tuple(PROMPT[:8])
    assert len({keys(), *(keys(**each) for each in others * 2)}) == 1 + len(others)


def lmcache_v1(**state):
    package = mock.Mock(return_value=mock.Mock(**state))
    module = "lmcache.integration.vllm.vllm_v1_adapter"
    with stand_in(
        "lmcache.inprocess.integration.vllm.vllm_v1_adapter", SimpleNamespace(LMCacheConnectorV1Impl=package)
    ):
        return (*scheduler_with("LMCacheConnectorV1", module, LMCacheConnectorV1Impl=package), package())


def test_with_blending_a_request_with_an_adapter_neither_loads_nor_saves():
    setup, scheduler, package = lmcache_v1(config=SimpleNamespace(enable_blending=True))
    package.get_num_new_matched_tokens.side_effect = lambda each, _: (
        4 * (each.all_token_ids[:4] == PROMPT[:4])
    )
    package.build_connector_meta.return_value.requests = [SimpleNamespace(req_id=name) for name in "ab"]
    scheduler.add_request(engine.make_request(setup, "a", PROMPT, 1))
    scheduler.add_request(engine.make_request(setup, "b", PROMPT, 1, lora_request=adapters.request(1)))
    step = scheduler.schedule()
    assert step.num_scheduled_tokens == {"a": len(PROMPT) - 4, "b": len(PROMPT)}
    assert [each.req_id for each in step.kv_connector_metadata.requests] == ["a"]
    # LMCache asserts that it has looked up each request that resumes.
    assert [each.args[0].request_id for each in package.get_num_new_matched_tokens.mock_calls] == ["a", "b"]


@pytest.mark.patch("worker.failed-loads")
@pytest.mark.parametrize(("failed_blocks", "skipped"), [(set(), 4), ({1}, len(PROMPT))])
def test_lmcache_stores_nothing_in_the_step_in_which_its_load_has_failed(failed_blocks, skipped):
    _, scheduler, package = lmcache_v1(_invalid_block_ids=failed_blocks)
    save = SimpleNamespace(token_ids=PROMPT, save_spec=SimpleNamespace(skip_leading_tokens=4))
    package.wait_for_save = lambda: seen.append(save.save_spec.skip_leading_tokens)
    seen = []
    scheduler.connector.bind_connector_metadata(SimpleNamespace(requests=[save]))
    scheduler.connector.wait_for_save()
    assert seen == [skipped]
