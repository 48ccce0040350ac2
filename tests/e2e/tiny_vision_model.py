"""A tiny random Qwen2-VL, and what a chat request can carry of an image. Its text half is `tiny_model`."""

import base64
import io
import json

from tests.e2e import tiny_model
from tests.e2e.tiny_model import HIDDEN, LAYERS, VOCABULARY

WIDTH, PATCH, MERGE = 64, 14, 2
GRID = 12
"""An image has so many patches on each side, and so `POSITIONS` tokens."""
POSITIONS = (GRID // MERGE) ** 2
SPECIAL = {
    "image": "image_pad",
    "video": "video_pad",
    "vision_start": "vision_start",
    "vision_end": "vision_end",
}
ARGUMENTS = (
    *("--enable-mm-embeds", "--skip-mm-profiling", "--chat-template-content-format", "string"),
    *("--limit-mm-per-prompt", json.dumps({"image": 1, "video": 0})),
)


def write(folder):
    import numpy as np
    from safetensors.numpy import load_file, save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, first_special = tiny_model.write(folder), VOCABULARY - len(SPECIAL)
    special = [f"<|{word}|>" for word in SPECIAL.values()]
    words = [*(f"t{token}" for token in range(first_special)), *special]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")

    config = tiny_model.CONFIG | {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        "rope_theta": 10000.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "vision_config": {
            "depth": 1,
            "embed_dim": WIDTH,
            "hidden_size": HIDDEN,
            "num_heads": 2,
            "mlp_ratio": 1,
        },
        **{f"{name}_token_id": first_special + index for index, name in enumerate(SPECIAL)},
    }
    (folder / "config.json").write_text(json.dumps(config))
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2VLProcessor"}
    processor |= {"min_pixels": (MERGE * PATCH) ** 2, "max_pixels": (2 * GRID * PATCH) ** 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))

    weights, generator, merged = (
        load_file(folder / "model.safetensors"),
        np.random.default_rng(1),
        WIDTH * MERGE**2,
    )
    shapes = {
        **dict.fromkeys(("blocks.0.norm1", "blocks.0.norm2", "merger.ln_q"), (WIDTH,)),
        **dict.fromkeys(("blocks.0.attn.proj", "blocks.0.mlp.fc1", "blocks.0.mlp.fc2"), (WIDTH, WIDTH)),
        "blocks.0.attn.qkv": (3 * WIDTH, WIDTH),
        "merger.mlp.0": (merged, merged),
        "merger.mlp.2": (HIDDEN, merged),
        "patch_embed.proj": (WIDTH, 3, 2, PATCH, PATCH),
    }
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else generator.standard_normal(shape) * 0.15
        weights[f"visual.{name}.weight"] = values.astype("float32")
    biased = [f"visual.{name}" for name in shapes if name != "patch_embed.proj"]
    biased += [f"model.layers.{layer}.self_attn.{name}_proj" for layer in range(LAYERS) for name in "qkv"]
    weights |= {f"{name}.bias": np.zeros(len(weights[f"{name}.weight"]), "float32") for name in biased}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def image(seed):
    """A part of a message's content."""
    import numpy as np
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (GRID * PATCH, GRID * PATCH, 3), "uint8")
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def embeddings(seed):
    import torch

    return _as_part(torch.randn(POSITIONS, HIDDEN, generator=torch.Generator().manual_seed(seed)))


def filler(value):
    """As NVIDIA Dynamo sends a decode worker: one value throughout, and the grid, which M-RoPE needs."""
    import torch

    return _as_part(torch.full((POSITIONS, HIDDEN), float(value)))


def _as_part(rows):
    import torch

    fields = {}
    for name, tensor in {"image_embeds": rows, "image_grid_thw": torch.tensor([1, GRID, GRID])}.items():
        torch.save(tensor, file := io.BytesIO())
        fields[name] = base64.b64encode(file.getvalue()).decode()
    return {"type": "image_embeds", "image_embeds": fields}
