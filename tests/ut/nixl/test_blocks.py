import inspect
import json
from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.sched import scheduler

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE, SETUP
from tests.ut.nixl.steps import as_from_stock
from tests.ut.simulation.stock_limits import before

pytestmark = pytest.mark.patch("worker.nixl-blocks")


@pytest.mark.skipif(ranks.KEYS_APART, reason="the worker cannot rearrange this release's CPU cache")
@pytest.mark.parametrize(("ratio", "decode_tp"), [(2, 1), (4, 2)])
def test_larger_decode_blocks_get_their_own_tokens_after_any_prefix_hit(fleet, ratio, decode_tp):
    size = ratio * SETUP.block_size
    prefill = fleet.start("kv_producer")
    decode = fleet.start("kv_consumer", replace(SETUP, block_size=size, tp=decode_tp))
    for index, (hit, rest) in enumerate(
        [(0, 3), (0, size + 5), (1, 1), (1, size + 3), (2, size - 1), (1, size)]
    ):
        work = job(chr(ord("a") + index), hit * size + rest, 4)
        fleet.ask(decode, job(f"start {index}", 0, 1, prompt=work.prompt[: hit * size + 1]))
        assert fleet.through(prefill, decode, work).is_right
    fleet.check_drained()


def hybrid(role, scratch=0, mode="none", cuts=True):
    """The scheduler half alone: a worker needs a real Mamba layer."""
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    setup = replace(SETUP, pool=32, async_scheduling=False, transfer=transfer)
    if mode == "none":  # One state for the whole request.
        setup = replace(setup, prefix_caching=False, block_size=16)
    size = setup.block_size
    spec = caches.MambaSpec(
        size, ((8,),), (torch.float32,), mamba_cache_mode=mode, num_speculative_blocks=scratch
    )
    config, cache = engine.make_config(setup), engine.make_cache_config(setup)
    config.cache_config.mamba_cache_mode, config.cache_config.mamba_block_size = mode, size
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    cache.kv_cache_groups.append(caches.KVCacheGroupSpec(["states"], spec))
    with mock.patch.multiple(engine, make_config=lambda _: config, make_cache_config=lambda _: cache):
        driver = Driver(setup)
    if cuts and not hasattr(
        driver.scheduler.connector.connector_scheduler, "_truncate_mamba_request_for_prefill"
    ):
        pytest.skip("this release does not transfer states, or has its own rules for them")
    return driver


def send(driver, name, length, params):
    driver.add_request(name, range(length), sampling={"extra_args": {"kv_transfer_params": dict(params)}})
    return driver.scheduler.schedule()


def prefill_on(driver, name, length):
    [output] = driver.end_step(send(driver, name, length, REMOTE_DECODE))
    return json.loads(json.dumps(output.kv_transfer_params))


@pytest.mark.parametrize(
    ("theirs", "ours", "mode"), [(2, 0, "none"), (0, 2, "none"), (2, 2, "align")], ids=str
)
def test_the_state_is_paired_with_the_state_and_not_with_a_scratch_slot(theirs, ours, mode):
    prefill, decode = hybrid("kv_producer", theirs, mode), hybrid("kv_consumer", ours, mode)
    if mode == "align" and "connector is not verified yet" in inspect.getsource(scheduler):
        pytest.skip("this release's scheduler loads nothing in that mode")
    hand_off = prefill_on(prefill, "a", 9)
    load = send(decode, "a", 9, hand_off).kv_connector_metadata.reqs_to_recv["a"]
    source, slots = (each.scheduler.kv_cache_manager.get_block_ids("a")[1] for each in (prefill, decode))
    assert list(load.local_block_ids[1]) == [slots[-1 - ours]]
    assert list(load.remote.block_ids[1]) == [source[-1 - theirs]]


def test_a_stock_prefill_servers_slots_are_paired_as_stock_pairs_them():
    hand_off = as_from_stock(prefill_on(hybrid("kv_producer", 2), "a", 9))
    load = send(hybrid("kv_consumer", 2), "a", 9, hand_off).kv_connector_metadata.reqs_to_recv["a"]
    assert len(load.local_block_ids[1]) == len(load.remote.block_ids[1])


def test_a_prompt_whose_cut_form_is_all_in_the_prefix_cache_is_served():
    prefill = hybrid("kv_producer", mode="align")
    if not hasattr(prefill.scheduler.connector, "on_new_request"):
        pytest.skip("this release does not tell a connector that a request has arrived")
    for name in "ab":
        assert prefill_on(prefill, name, 2 * SETUP.block_size + 1)["remote_block_ids"]


@pytest.mark.skipif(not before("0.19"), reason="this release leaves a prompt's last token out of its state")
def test_a_mamba_state_that_has_seen_the_last_token_is_not_loaded():
    prefill, decode = (hybrid(role, cuts=False) for role in ("kv_producer", "kv_consumer"))
    assert send(decode, "a", 9, prefill_on(prefill, "a", 9)).num_scheduled_tokens == {"a": 9}
