"""Which of a prefill leg's blocks vLLM's Mooncake connector is given. Its worker pairs them from the end."""

from dataclasses import replace
from unittest import mock

import pytest

pytest.importorskip("vllm.utils.hashing")

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import SupportsHMA

from kv_patches.verify.harness import engine
from kv_patches.verify.harness.driver import Driver
from kv_patches.verify.harness.handoff.mooncake import RoutedMooncake
from kv_patches.verify.harness.handoff.pairs import SETUP
from kv_patches.verify.harness.mooncake import ranks
from kv_patches.verify.harness.mooncake.fleet import module
from kv_patches.verify.harness.server.model import Recurrent

pytestmark = pytest.mark.patch("worker.mooncake-parameters")
TAKES_GROUPS = issubclass(module.MooncakeConnector, SupportsHMA)
ONLY_0_36 = pytest.mark.skipif(not hasattr(module, "_use_layerwise"), reason="It is new in 0.36")


@pytest.mark.parametrize("windows", [(None,), (None, 8)][: 1 + TAKES_GROUPS], ids=str)
def test_blocks_for_draft_tokens_are_not_handed_off(windows):
    setup = replace(SETUP, windows=windows, draft_tokens=2, prefix_caching=False, long_prefill_threshold=8)
    with RoutedMooncake(setup) as pair, pair.counting_prefill(pair.decode) as chunks:
        assert [pair.route({"prompt": [n] * n}).outcome for n in range(13, 17)] == ["right"] * 4
        assert max(chunks) <= 1 + setup.draft_tokens
        assert pair.taken_blocks() == (0, 0)


@pytest.mark.skipif(not TAKES_GROUPS, reason="This release does not start with several cache groups")
def test_a_group_that_never_drops_a_block_is_handed_off_without_the_answers_blocks():
    with RoutedMooncake(replace(SETUP, windows=(None, 2 * engine.MAX_MODEL_LEN))) as pair:
        body, (sending, pulling) = {"prompt": [7] * 14}, pair.legs()
        pair.finish(pair.post(pair.prefill, body | {"max_tokens": 9}, sending))
        assert pair.finish(pair.post(pair.decode, body, pulling)).outcome == "right"


@pytest.mark.skipif(
    ranks.TAKES_STATE or not TAKES_GROUPS, reason="Only 0.20 to 0.24 take such a model wrongly"
)
def test_a_model_with_mamba_layers_is_computed_where_the_connector_knows_no_states():
    # The connector dies of a state that is not a tensor, unless the backend keeps keys and values apart.
    two_states = {
        "get_state_shape": lambda layer: ((4 * layer.block_size,),) * 2,
        "get_state_dtype": lambda layer: (torch.float32,) * 2,
    }
    with (
        mock.patch.multiple(Recurrent, **two_states),
        mock.patch.object(
            module.MooncakeConnectorWorker, "register_kv_caches", lambda worker, kv_caches: None
        ),
        RoutedMooncake(replace(SETUP, recurrent=True, prefix_caching=False)) as pair,
    ):
        assert pair.route({"prompt": [7] * 14}).outcome == "right"
        assert pair.taken_blocks() == (0, 0)


@ONLY_0_36
def test_a_decode_server_that_computes_the_prompts_end_again_loads_only_if_the_blocks_pair():
    with RoutedMooncake(kv_load_failure_policy="recompute") as pair, pair.counting_prefill() as chunks:
        pair.decode.scheduler.connector.connector_scheduler._prefill_backoff = lambda: 2
        assert [pair.route({"prompt": [n] * n}).outcome for n in (12, 14)] == ["right"] * 2
        assert chunks == [2, 14]


@ONLY_0_36
def test_a_layerwise_prefill_leg_that_asks_for_more_tokens_ends_after_one():
    transfer = {"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"}
    transfer["kv_connector_extra_config"] = {"transfer_mode": "layerwise"}
    with mock.patch.object(module, "_validate_layerwise_config"):
        server = Driver(engine.Setup(async_scheduling=False, transfer=transfer))
    leg = {"extra_args": {"kv_transfer_params": {"do_remote_decode": True, "transfer_id": "t"}}}
    server.add_request("a", range(10), 9, sampling=leg)
    [output] = server.end_step(server.scheduler.schedule())
    assert output.finished
