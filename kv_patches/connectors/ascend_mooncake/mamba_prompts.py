"""The rule of `transfer/mamba_prompts.py`, for vllm-ascend's Mooncake connectors."""

from kv_patches.connectors.ascend_hybrid.failures import MODULE as HYBRID
from kv_patches.connectors.ascend_layerwise.signals import MODULE as LAYERWISE
from kv_patches.connectors.ascend_mooncake.releases import MODULE
from kv_patches.runtime import ASCEND, Patch, Side, defines, release
from kv_patches.transfer import mamba_prompts

_CUT = "_truncate_request_for_prefill"
_V1_IS_FIXED, _HYBRID_IS_FIXED = (mamba_prompts.cuts_on_arrival(each, _CUT) for each in (MODULE, HYBRID))
_LAYERWISE_NAME, _LAYERWISE_CUT = "MooncakeLayerwiseConnector", "_truncate_request_for_hybrid_prefill"
_LAYERWISE_CUTS_LATE = (
    defines(f"{LAYERWISE}:{_LAYERWISE_NAME}Scheduler.{_LAYERWISE_CUT}") | release(ASCEND, ">=0.23")
) & ~mamba_prompts.cuts_on_arrival(LAYERWISE, _LAYERWISE_CUT, _LAYERWISE_NAME)

PATCH = Patch(
    name="worker.ascend-mamba-prompts",
    symptom="With vllm-ascend's Mooncake and a hybrid model, a repeated prompt kills the prefill engine",
    upstream=("https://github.com/vllm-project/vllm/issues/53514",),
    engine=ASCEND,
    offered=">=0.22",
    tested=ASCEND.tested(">=0.22"),
    not_needed={
        "its connectors cut no prompt": ~defines(HYBRID) & release(ASCEND, ">=0.18,<0.20"),
        "its connectors cut the prompt on arrival": _V1_IS_FIXED & _HYBRID_IS_FIXED & ~_LAYERWISE_CUTS_LATE,
    },
    hooks=(
        mamba_prompts.hook(MODULE, "need_truncate", _CUT, when=~_V1_IS_FIXED),
        mamba_prompts.hook(HYBRID, "need_truncate", _CUT, when=~_HYBRID_IS_FIXED),
        mamba_prompts.hook(LAYERWISE, "need_truncate", _LAYERWISE_CUT, _LAYERWISE_CUTS_LATE, _LAYERWISE_NAME),
    ),
    connector="MooncakeConnectorV1",
    other_connectors=("MooncakeHybridConnector", _LAYERWISE_NAME),
    messages=mamba_prompts.MESSAGES,
    cause=mamba_prompts.CAUSE,
    side=Side.PREFILL,
    active_if=lambda config: config.kv_transfer_config.is_kv_producer,
)
