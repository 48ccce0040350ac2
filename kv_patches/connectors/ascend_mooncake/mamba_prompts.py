"""The rule of `transfer/mamba_prompts.py`, for vllm-ascend's Mooncake connectors."""

from kv_patches.connectors.ascend_mooncake.releases import HYBRID, LAYERWISE, MODULE, layerwise_has
from kv_patches.runtime import ASCEND, Patch, Side, Target, defines, release
from kv_patches.transfer import mamba_prompts
from kv_patches.transfer.releases import is_cut_on_arrival

CUT = "_truncate_request_for_prefill"
LAYERWISE_CUT = "_truncate_request_for_hybrid_prefill"
V1_IS_FIXED, HYBRID_IS_FIXED = (
    is_cut_on_arrival(Target(f"{each}:MooncakeConnectorScheduler"), CUT) for each in (MODULE, HYBRID)
)
_LAYERWISE = Target(f"{LAYERWISE}:MooncakeLayerwiseConnectorScheduler")
LAYERWISE_CUTS_LATE = layerwise_has(LAYERWISE_CUT) & ~is_cut_on_arrival(_LAYERWISE, LAYERWISE_CUT)

PATCH = Patch(
    name="worker.ascend-mamba-prompts",
    symptom="With vllm-ascend's Mooncake and a hybrid model, a repeated prompt kills the prefill engine",
    upstream=("https://github.com/vllm-project/vllm/issues/53514",),
    engine=ASCEND,
    offered=">=0.22",
    tested=ASCEND.tested(">=0.22"),
    not_needed={
        "its connectors cut no prompt": ~defines(HYBRID) & release(ASCEND, ">=0.18,<0.20"),
        "its connectors cut the prompt on arrival": V1_IS_FIXED & HYBRID_IS_FIXED & ~LAYERWISE_CUTS_LATE,
    },
    connector="MooncakeConnectorV1",
    other_connectors=("MooncakeHybridConnector", "MooncakeLayerwiseConnector"),
    messages=mamba_prompts.MESSAGES,
    cause=mamba_prompts.CAUSE,
    side=Side.PREFILL,
    active_if=lambda config: config.kv_transfer_config.is_kv_producer,
)
