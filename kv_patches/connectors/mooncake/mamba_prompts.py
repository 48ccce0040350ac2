"""The rule of `transfer/mamba_prompts.py`, for vLLM's `MooncakeConnector`."""

from kv_patches.connectors.mooncake.releases import HALF
from kv_patches.runtime import VLLM, Cure, Patch, Side, Target, defines, release
from kv_patches.transfer import mamba_prompts
from kv_patches.transfer.releases import is_cut_on_arrival

CUT = "_truncate_mamba_request_for_prefill"

PATCH = Patch(
    name="worker.mooncake-mamba-prompts",
    symptom="With Mooncake and a hybrid model, a repeated prompt kills the prefill engine",
    upstream=(Cure("https://github.com/vllm-project/vllm/pull/53663"),),
    engine=VLLM,
    offered=">=0.18",
    tested=VLLM.tested(">=0.25,<0.29"),
    not_needed={
        "its MooncakeConnector does not take hybrid models": release(VLLM, ">=0.18,<0.25")
        & ~defines(f"{HALF}.{CUT}"),
        "its MooncakeConnector cuts the prompt on arrival": is_cut_on_arrival(Target(HALF), CUT),
    },
    connector="MooncakeConnector",
    messages=mamba_prompts.MESSAGES,
    cause=mamba_prompts.CAUSE,
    side=Side.PREFILL,
    active_if=lambda config: config.kv_transfer_config.is_kv_producer,
)
