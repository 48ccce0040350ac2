"""A tiny random Llama, and prompts for it. It has two layers and two KV heads, so PP 2 and TP 2 work."""

import json
import random
from pathlib import Path

VOCABULARY = 2048
HIDDEN = 128
LAYERS = 2
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ATTENTION = {f"{name}_proj": (HIDDEN // 2 if name in "kv" else HIDDEN, HIDDEN) for name in "qkvo"}


def write(folder, config=None, attention=ATTENTION):
    """Writes the model and its tokenizer, whose words are t0, t1 and so on. Returns the folder.

    A model with other attention gives what differs in its `config`, and the shapes of those weights.
    """
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    save_file(_weights(attention), folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({f"t{token}": token for token in range(VOCABULARY)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def write_eagle_head(folder, tokens):
    """Writes an EAGLE head for the model. After one of `tokens`, it drafts the same token again."""
    import numpy as np
    from safetensors.numpy import save_file

    folder, target = Path(folder), _weights()
    (folder / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": 1}))
    # Its layer adds nothing, and its first matrix takes a token's embedding to that token's output row.
    weights = {
        name.removeprefix("model."): np.zeros_like(value)
        for name, value in target.items()
        if name.startswith("model.layers.0.") and "input_layernorm" not in name
    }
    embeddings, outputs = (target[f"{name}.weight"][tokens].T for name in ("model.embed_tokens", "lm_head"))
    weights["fc.weight"] = np.pad(outputs @ np.linalg.pinv(embeddings), ((0, 0), (0, HIDDEN)))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _weights(attention=ATTENTION):
    import numpy as np

    generator = np.random.default_rng(0)

    def matrix(rows, columns=HIDDEN):
        # Large enough that attention is sharp, so a wrong block of KV changes the answer.
        scale = 0.15 * (HIDDEN / columns) ** 0.5
        return (generator.standard_normal((rows, columns)) * scale).astype("float32")

    ones = np.ones(HIDDEN, "float32")
    weights = {"model.embed_tokens": matrix(VOCABULARY), "lm_head": matrix(VOCABULARY), "model.norm": ones}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for name, shape in attention.items():
            is_norm = len(shape) == 1
            weights[f"{layer}.self_attn.{name}"] = np.ones(shape, "float32") if is_norm else matrix(*shape)
        for name in ("gate", "up", "down"):
            weights[f"{layer}.mlp.{name}_proj"] = matrix(HIDDEN)
        for name in ("input", "post_attention"):
            weights[f"{layer}.{name}_layernorm"] = ones
    return {f"{name}.weight": value for name, value in weights.items()}


def prompts(count, shortest=40, longest=400, seed=0):
    """Lists of token ids."""
    generator = random.Random(seed)
    return [
        generator.choices(range(3, VOCABULARY), k=generator.randint(shortest, longest)) for _ in range(count)
    ]
