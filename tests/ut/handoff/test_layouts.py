"""Two servers whose KV has the same size and another meaning."""

import contextlib
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch

from kv_patches.transfer.handoff import layouts
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.nixl import RoutedNixl

pytestmark = pytest.mark.patch("worker.nixl-parameters", "worker.mooncake-parameters")
BODY = {"prompt": list(range(1, 11))}
CHANGES = {
    "--kv-cache-dtype": lambda config: mock.patch.object(config.cache_config, "cache_dtype", "fp8_e5m2"),
    "the model's head size": lambda config: mock.patch.object(
        config, "model_config", engine.changed(config.model_config, get_head_size=lambda: 16)
    ),
}


@pytest.mark.parametrize("make", [RoutedNixl, RoutedMooncake])
@pytest.mark.parametrize("setting", CHANGES)
def test_kv_of_another_layout_is_computed_and_released_and_the_log_names_the_setting(make, setting):
    with contextlib.ExitStack() as stack:
        pair = stack.enter_context(make(kv_load_failure_policy="recompute"))
        chunks = stack.enter_context(pair.counting_prefill())
        stack.enter_context(
            CHANGES[setting](pair.prefill.scheduler.connector.connector_scheduler.vllm_config)
        )
        warn = stack.enter_context(mock.patch("kv_patches.runtime.logger.warning"))
        assert pair.route(BODY).outcome == "right"
        assert (chunks, pair.taken_blocks()) == ([10], (0, 0))
        assert f"{setting} must be the same" in " ".join(
            str(each) for call in warn.mock_calls for each in call.args
        )


def layout(dtype=torch.float32, configured="auto", **of_connector):
    setup = engine.Setup()
    config, cache = engine.make_config(setup), engine.make_cache_config(setup)
    config.cache_config.cache_dtype = configured
    group = cache.kv_cache_groups[0]
    for spec in group.kv_cache_specs.values() if hasattr(group, "kv_cache_specs") else [group.kv_cache_spec]:
        object.__setattr__(spec, "dtype", dtype)
    return layouts.of_server(config, cache, of_connector)


def test_the_type_of_the_cache_counts_and_not_how_it_was_asked_for():
    assert layouts.difference(layout(torch.float16), layout(torch.bfloat16))
    assert layouts.difference(layout(torch.uint8, "fp8"), layout(torch.uint8, "fp8_e5m2"))
    assert not layouts.difference(layout(torch.uint8, "fp8"), layout(torch.uint8, "fp8_e4m3"))
    assert not layouts.difference(layout(torch.uint8, "fp8"), layout(torch.uint8, "auto"))


def test_only_what_both_servers_state_is_compared():
    converts = {layouts.KV_TYPE: None}
    assert not layouts.difference(layout(torch.float16, **converts), layout(torch.int8, **converts))
    assert not layouts.difference({}, layout(interleave=1))
    assert "interleave must be the same" in layouts.difference(layout(interleave=1), layout(interleave=16))
