"""`kv_checksum: enforce` on real vllm-ascend pairs."""

import pytest

from tests.e2e import damage, tiny_model
from tests.e2e.ascend.servers import BLOCK_SIZE, ONE_RANK, AscendPair, Layout, case
from tests.e2e.server import running

ENFORCE = {"kv_connector_extra_config": {"kv_checksum": "enforce"}, "kv_load_failure_policy": "recompute"}


@pytest.mark.parametrize(
    ("name", "prefill", "decode"), [case("gqa", Layout(tp=2), ONE_RANK), case("mla", ONE_RANK, ONE_RANK)]
)
def test_each_kind_of_damage_is_caught(name, prefill, decode, model_named, expected, device, logs):
    prompts = tiny_model.prompts(len(damage.KINDS), 390, 500, seed=1) + tiny_model.prompts(6, 2, 500, seed=2)
    pair = AscendPair(
        model_named(name),
        prefill,
        decode,
        settings=ENFORCE,
        prefill_arguments=damage.ARGUMENTS,
        decode_arguments=damage.ARGUMENTS,
        env={"VLLM_SERVER_DEV_MODE": "1"},
        logs=logs,
        device=device,
    )
    with running(*pair.servers):
        damage.assert_each_kind_is_caught(pair, prompts, expected(prompts, model=name), size=BLOCK_SIZE)
