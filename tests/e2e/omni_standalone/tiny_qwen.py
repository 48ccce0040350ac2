"""Configs and tokenizers of Qwen3-TTS and Qwen3-Omni, with narrow layers. The plugin makes the weights.

The codebooks, the audio rates and the special tokens are those of the published models, since vllm-omni has
some of them in its code. A text is words such as "w7".
"""

import json

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
ROPE = {"rope_type": "default", "interleaved": True, "mrope_interleaved": True, "mrope_section": [8, 4, 4]}
END_OF_SPEECH = 2150
CODEC = {
    "num_code_groups": 16,
    "code_predictor_config": {**SMALL, "num_code_groups": 16},
    "position_id_per_seconds": 13,
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": END_OF_SPEECH,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
}
ROLES = {"\n": 198, "user": 872, "system": 8948, "assistant": 77091}
SPECIAL = {
    "im_start": ("<|im_start|>", 151644),
    "eos": ("<|im_end|>", 151645),
    "vision_bos": ("<|vision_start|>", 151652),
    "vision_eos": ("<|vision_end|>", 151653),
    "image": ("<|image_pad|>", 151655),
    "video": ("<|video_pad|>", 151656),
    "audio_bos": ("<|audio_start|>", 151669),
    "audio_eos": ("<|audio_end|>", 151670),
    "audio": ("<|audio_pad|>", 151675),
}
VOCABULARY = 151680
# The thinker's layer whose states the talker gets. vllm-omni 0.26 has the number in its code.
HIDDEN_LAYER = 24
MEDIA = {f"{name}_token_id": SPECIAL[name][1] for name in ("image", "video", "audio")} | {
    "audio_start_token_id": SPECIAL["audio_bos"][1],
    "audio_end_token_id": SPECIAL["audio_eos"][1],
    "vision_start_token_id": SPECIAL["vision_bos"][1],
    "vision_end_token_id": SPECIAL["vision_eos"][1],
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }} {% else %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _write(folder, files, words, size):
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    names = {token: f"w{token}" for token in range(size)} | {token: word for word, token in words.items()}
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in names.items()}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"<\|\w+\|>|\n|\w+"), "removed", invert=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_tts(folder):
    talker = {
        **SMALL,
        **CODEC,
        "text_hidden_size": 64,
        "text_vocab_size": 128,
        "rope_scaling": ROPE,
        "codec_think_id": 2154,
        "codec_language_id": {"english": 2050, "french": 2061},
        "spk_id": {"vivian": 3065, "ryan": 3061},
        "spk_is_dialect": {"vivian": False, "ryan": False},
    }
    words = {"\n": 120, "user": 121, "assistant": 122, "<|im_start|>": 123, "<|im_end|>": 124}
    encoder = {"num_filters": 4, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    files = {
        "config.json": {
            "model_type": "qwen3_tts",
            "architectures": ["Qwen3TTSForConditionalGeneration"],
            "tts_model_type": "custom_voice",
            "tokenizer_type": "qwen3_tts_tokenizer_12hz",
            "talker_config": talker,
            "speaker_encoder_config": {"enc_dim": 64},
            "im_start_token_id": 123,
            "im_end_token_id": 124,
            "tts_pad_token_id": 125,
            "tts_bos_token_id": 126,
            "tts_eos_token_id": 127,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|im_end|>",
        },
        "speech_tokenizer/config.json": {
            "model_type": "qwen3_tts_tokenizer_12hz",
            "decoder_config": {**SMALL, "latent_dim": 64, "decoder_dim": 64, "codebook_dim": 64},
            "encoder_config": {**SMALL, **encoder, "upsample_groups": 64},
        },
        "speech_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "sampling_rate": 24000,
        },
    }
    return _write(folder, files, words, 128)


def write_omni(folder):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    text = {**SMALL, **experts, "rope_scaling": ROPE, "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64, "d_model": 64}
    files = {
        "config.json": {
            "model_type": "qwen3_omni_moe",
            "architectures": ["Qwen3OmniMoeForConditionalGeneration"],
            "thinker_config": {
                **MEDIA,
                "text_config": {**text, "num_hidden_layers": HIDDEN_LAYER + 1, "vocab_size": VOCABULARY},
                "vision_config": {
                    **vision,
                    "image_size": 768,
                    "apply_vit_abs_pos_embed": True,
                    "deepstack_visual_indexes": [0],
                },
                "audio_config": {**audio, "output_dim": 64, "downsample_hidden_size": 8},
            },
            "talker_config": {
                **MEDIA,
                **CODEC,
                "text_config": {**text, "shared_expert_intermediate_size": 64},
                "thinker_hidden_size": 64,
                "accept_hidden_layer": HIDDEN_LAYER,
                "speaker_id": {"chelsie": 2301, "ethan": 2302},
            },
            "code2wav_config": {**SMALL, "decoder_dim": 64},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "chat_template": CHAT_TEMPLATE,
            "eos_token": "<|im_end|>",
            "pad_token": "<|im_end|>",
            "extra_special_tokens": {f"{name}_token": SPECIAL[name][0] for name in SPECIAL if name != "eos"},
        },
        "preprocessor_config.json": {
            "processor_class": "Qwen3OmniMoeProcessor",
            "feature_extractor_type": "WhisperFeatureExtractor",
            "feature_size": 128,
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 16,
            "min_pixels": 64 * 64,
            "max_pixels": 64 * 64,
        },
    }
    return _write(folder, files, ROLES | dict(SPECIAL.values()), VOCABULARY)
