"""Images: what a request carries of one, and the model's encoder and M-RoPE positions for it.

The encoder cache, its budgets and the gathering of embeddings are the engine's. No image is decoded, so the
model has no multimodal processor, and the setup gives the budgets.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.multimodal import MULTIMODAL_REGISTRY, inputs
from vllm.multimodal.encoder_budget import MultiModalBudget

from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.server.answers import Image


def feature(image: Image) -> Any:
    """What the input processor makes of it. As in Qwen2-VL, its grid stays on the CPU, for M-RoPE."""
    pixels, grid = torch.tensor(image.embeddings), torch.tensor(image.width)
    data = {
        "pixels": inputs.MultiModalFieldElem(pixels, inputs.MultiModalBatchedField()),
        "grid": inputs.MultiModalFieldElem(grid, inputs.MultiModalBatchedField(keep_on_cpu=True)),
    }
    return inputs.MultiModalFeatureSpec(
        data=inputs.MultiModalKwargsItem(data),
        modality="image",
        identifier=f"image-{image.content}-{image.length}-{image.width}",
        mm_position=inputs.PlaceholderRange(image.offset, image.length),
    )


class Vision:
    """The methods of a multimodal model. An embedding has the place of a token, in the first column."""

    supports_mrope = True
    requires_raw_input_tokens = False

    def embed_multimodal(self, pixels: Sequence[torch.Tensor], **others: object) -> list[torch.Tensor]:
        return [
            torch.nn.functional.pad(each[:, None].float(), (0, engine.HIDDEN_SIZE - 1)) for each in pixels
        ]

    def get_mrope_input_positions(
        self, input_tokens: Sequence[int], mm_features: Sequence[Any]
    ) -> tuple[torch.Tensor, int]:
        images = [
            Image(each.mm_position.offset, each.mm_position.length, 0, int(each.data["grid"].data))
            for each in mm_features
        ]
        *positions, following = answers.mrope_positions(len(input_tokens) + 1, images)
        return torch.tensor(positions).T.contiguous(), following[0] - len(input_tokens)


def _takes_images(inner: Callable[[Any], bool], model_config: Any) -> bool:
    return engine.is_scripted_multimodal(model_config) or inner(model_config)


def _set_budgets(inner: Callable[[Any], None], budget: Any, vllm_config: Any) -> None:
    if not engine.is_scripted_multimodal(vllm_config.model_config):
        inner(vllm_config)
        return
    size = vllm_config.scheduler_config.encoder_cache_size
    budget.encoder_compute_budget = budget.encoder_cache_size = size
    budget.mm_max_toks_per_item, budget.cache = {"image": size}, None


@functools.cache
def install() -> None:
    wrap(MultiModalBudget, "__init__", _set_budgets)
    if hasattr(MULTIMODAL_REGISTRY, "supports_multimodal_inputs"):  # The newest releases ask the config.
        wrap(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", _takes_images)
