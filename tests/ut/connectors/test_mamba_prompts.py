import pytest

pytest.importorskip("vllm.utils.hashing")

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kv_patches.runtime import wrap
from kv_patches.verify.harness.mooncake import ranks
from kv_patches.verify.harness.mooncake.fleet import MooncakeFleet, prompt

pytestmark = pytest.mark.patch("worker.mooncake-mamba-prompts")


@pytest.mark.parametrize(("is_hybrid", "lengths"), [(True, [8, 9]), (False, [9, 9])])
def test_only_a_hybrid_models_prefill_leg_is_cut_and_another_plugin_hears_of_each_arrival(is_hybrid, lengths):
    heard = []

    def listen(inner, connector, request):
        heard.append(request.num_prompt_tokens)
        inner(request)

    with MooncakeFleet() as fleet, wrap(KVConnectorBase_V1, "on_new_request", listen):
        prefill = fleet.start("kv_producer")
        ranks.mooncake_in(prefill.scheduler.connector).connector_scheduler._has_mamba = is_hybrid
        prefill.prefill("leg", prompt(1, length=9))
        prefill.send(prompt(2, length=9))
    assert heard == lengths
