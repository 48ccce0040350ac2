"""Tiny random models whose heads have the sizes that the NPU's operators take."""

from tests.e2e import tiny_model
from tests.e2e.tiny_model import HIDDEN

HEADS, HEAD = 4, 128
LATENT, ROPE = 512, 64


def _llama(kv_heads):
    config = {"num_attention_heads": HEADS, "num_key_value_heads": kv_heads, "head_dim": HEAD}
    shapes = {"q_proj": (HEADS * HEAD, HIDDEN), "o_proj": (HIDDEN, HEADS * HEAD)}
    return config, shapes | dict.fromkeys(("k_proj", "v_proj"), (kv_heads * HEAD, HIDDEN))


def _deepseek():
    """Every layer comes before the first that would have experts."""
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "q_lora_rank": HIDDEN,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": HEAD,
        "qk_rope_head_dim": ROPE,
        "v_head_dim": HEAD,
        "first_k_dense_replace": tiny_model.LAYERS,
        "rms_norm_eps": 1e-6,
    }
    shapes = {
        "q_a_proj": (HIDDEN, HIDDEN),
        "q_a_layernorm": (HIDDEN,),
        "q_b_proj": (HEADS * (HEAD + ROPE), HIDDEN),
        "kv_a_proj_with_mqa": (LATENT + ROPE, HIDDEN),
        "kv_a_layernorm": (LATENT,),
        "kv_b_proj": (HEADS * 2 * HEAD, LATENT),
        "o_proj": (HIDDEN, HEADS * HEAD),
    }
    return config, shapes


# TP 2 splits the two KV heads of "gqa". DCP needs ranks that share a head, as with "gqa1" and "mla".
MODELS = {"gqa": _llama(kv_heads=2), "gqa1": _llama(kv_heads=1), "mla": _deepseek()}


def write(name, folder):
    return tiny_model.write(folder, *MODELS[name])
