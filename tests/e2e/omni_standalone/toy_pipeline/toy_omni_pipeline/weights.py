"""Random weights for vllm-omni's own models, which are the same in every server."""

import zlib
from unittest import mock

import torch
import wrapt


def install():
    wrapt.register_post_import_hook(_replace_dummy_loader, "vllm.model_executor.model_loader.dummy_loader")
    models = "vllm_omni.model_executor.models"
    wrapt.register_post_import_hook(_seed_code_predictor, f"{models}.qwen3_omni.qwen3_omni_moe_talker")
    wrapt.register_post_import_hook(
        _leave_out_encoder, f"{models}.qwen3_tts.tokenizer_12hz.modeling_qwen3_tts_tokenizer_v2"
    )


def _replace_dummy_loader(module):
    """vLLM's own weights are so small that every input gives the same silence."""
    module.DummyModelLoader.load_weights = _load


def _load(_loader, model, _config):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    for name, tensor in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(tensor.shape, generator=generator)
        is_scale = "norm" in name or "cluster_usage" in name
        inputs = tensor[0].numel() if tensor.ndim else 1
        tensor.data.copy_(1 + values / 20 if is_scale else values / max(4, inputs**0.5))
    # The model's own method finds nothing to read. It then builds its tables, and reads the deploy config.
    nothing = {"__init__": lambda *_: None, "_get_weights_iterator": lambda *_: iter(())}
    with mock.patch.multiple(DefaultModelLoader, **nothing):
        model.load_weights([])
    # Qwen3-Omni does this only if it has read weights for its talker.
    if getattr(model, "talker", None) is not None:
        model._init_special_tokens_embeddings()


def _seed_code_predictor(module):
    """Qwen3-Omni's draws from the process's generator, so no two servers would give the same audio."""

    def predict(inner, _model, args, kwargs):
        torch.manual_seed(0)
        return inner(*args, **kwargs)

    wrapt.wrap_function_wrapper(
        module, "Qwen3OmniMoeTalkerForConditionalGeneration.code_predictor_forward", predict
    )


def _leave_out_encoder(module):
    """Only voice cloning uses it, and the transformers that comes with vllm-omni 0.26 cannot build it."""
    module.Qwen3TTSTokenizerV2Encoder._from_config = lambda *_, **__: torch.nn.Module()
