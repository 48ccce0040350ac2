"""A vllm-ascend decode server whose attention layer has prepared its W8A8 weights, with its own code."""

import contextlib
import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kv_patches.verify import Fault
from kv_patches.verify.harness.server.device import do_nothing

_RANK, _HEAD, _HEADS = 32, 16, 2


def _linear(rows: int, columns: int) -> Any:
    names = ("deq_scale", "quant_bias", "input_scale", "input_offset", "weight_scale")
    weight = torch.ones(rows, columns, dtype=torch.int8)
    return SimpleNamespace(weight=weight, **{name: torch.ones(columns) for name in names})


def prepare_weights(config: Any, sparse: bool = False) -> Any:
    """The layer, of the kind MLA or SFA. It has only what that preparation reads."""
    importlib.import_module("vllm_ascend.ops")  # On some releases the attention modules need it first.
    module = importlib.import_module(f"vllm_ascend.attention.{'sfa' if sparse else 'mla'}_v1")
    layer = object.__new__(module.AscendSFAImpl if sparse else module.AscendMLAImpl)
    norm = SimpleNamespace(weight=torch.ones(_RANK), bias=torch.zeros(_RANK))
    vars(layer).update(
        vllm_config=config,
        q_lora_rank=_RANK,
        kv_lora_rank=_RANK,
        qk_rope_head_dim=_HEAD,
        qk_nope_head_dim=_HEAD,
        num_heads=_HEADS,
        fused_qkv_a_proj=_linear(_RANK, 2 * _RANK + _HEAD),
        q_proj=_linear(_RANK, 2 * _HEAD * _HEADS),
        q_a_layernorm=norm,
        kv_a_layernorm=norm,
        kv_a_proj_with_mqa=None,
        enable_mlapo=True,
        _fused_qkv_a_kv_end=None,
        **dict.fromkeys(("fa_quant_layer", "_mlapo_uses_native_weights", "is_pcp_decode_sharded"), False),
    )
    # From 0.27 it asks for the device, which here has no FP8, and for some settings, which are the defaults.
    asked = {
        "get_current_hardware_profile": lambda: SimpleNamespace(supports=lambda capability: False),
        "get_ascend_config": lambda: SimpleNamespace(mlapo_keep_prefill_weights=False),
        "enable_dcp": bool,
    }
    with (
        mock.patch.dict(vars(module), asked),
        mock.patch.object(type(layer), "use_dcp", False, create=True),
        mock.patch("torch_npu.npu_format_cast", lambda tensor, *layout: tensor),
        mock.patch("torch.npu.empty_cache", do_nothing),
    ):
        fuse = getattr(layer, "_process_weights_for_fused", None) or layer._process_weights_for_fused_mlapo
        fuse(torch.float32)
    return layer


@contextlib.contextmanager
def without_prefill_weights(scheduler: Any, sparse: bool = False) -> Iterator[None]:
    """Raises `Fault` at a step that the layer, if it has freed its weights, would need them for."""
    is_freed = prepare_weights(scheduler.vllm_config, sparse).q_proj.weight is None
    drafts, schedule = scheduler.vllm_config.speculative_config, scheduler.schedule
    longest = 1 + (drafts.num_speculative_tokens if drafts else 0)

    def checked(*args: Any, **kwargs: Any) -> Any:
        step = schedule(*args, **kwargs)
        if is_freed and (tokens := max(step.num_scheduled_tokens.values(), default=0)) > longest:
            raise Fault(f"a decode server that has freed its prefill weights had to prefill {tokens} tokens")
        return step

    with mock.patch.object(scheduler, "schedule", checked):
        yield
