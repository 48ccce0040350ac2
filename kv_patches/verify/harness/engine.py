"""Builds the installed release's own config, scheduler and requests, with no model or accelerator."""

import copy
import dataclasses
import functools
import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from vllm import config as configs
from vllm.model_executor.models.registry import ModelRegistry
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1 import outputs
from vllm.v1 import request as requests
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.structured_output import StructuredOutputManager

from kv_patches.verify.harness.server.answers import IMAGE_TOKEN

MAX_MODEL_LEN = 4096
HIDDEN_SIZE = 8
VOCAB_SIZE = 128
_ARCHITECTURE = "WeightlessForCausalLM"
HAS_V1_RUNNER = importlib.util.find_spec("vllm.v1.worker.gpu_model_runner") is not None


@dataclass(frozen=True)
class Setup:
    """A server's settings, as far as its scheduler reads them."""

    pool: int = 64
    """Usable blocks. The engine keeps one more as its null block."""
    block_size: int = 4
    async_scheduling: bool = True
    pp: int = 1
    tp: int = 1
    v2_runner: bool = False
    npu: bool = False
    """vllm-ascend's worker and runner, in place of vLLM's."""
    draft_tokens: int = 0
    """As with EAGLE or MTP, so the scheduler also keeps lookahead slots."""
    policy: str = "fcfs"
    prefix_caching: bool = False
    token_budget: int = 256
    long_prefill_threshold: int = 0
    max_running: int = 16
    windows: tuple[int | None, ...] = (None,)
    """One cache group each: a sliding window, or None for full attention."""
    recurrent: bool = False
    """One more group, for the states of a hybrid model's Mamba or GDN layers. With prefix caching, it
    keeps the state at the end of a block, as `--mamba-cache-mode align` does."""
    pooling: bool = False
    """An embedding model."""
    encoder_cache: int = 0
    """The embeddings that the encoder cache holds. With any, the model takes images."""
    mrope: bool = False
    max_loras: int = 0
    dp: bool = False
    """The server is one DP rank of an MoE model, and so runs dummy steps while another has work."""
    late_writes: bool = False
    """What a step writes to the cache reaches the scripted peer as late as it can on a device."""
    transfer: dict[str, Any] | None = None
    """The arguments of `KVTransferConfig`."""
    scheduler: str | None = None
    """The qualified name of a scheduler class, in place of vLLM's."""
    additional_config: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_v2_runner(self) -> bool:
        return self.v2_runner or not HAS_V1_RUNNER

    @property
    def recurrent_block_size(self) -> int | None:
        return (self.block_size if self.prefix_caching else MAX_MODEL_LEN) if self.recurrent else None


class _Weightless(torch.nn.Module):
    """A class that is registered in the process spares vLLM the subprocess in which it inspects one."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> Any: ...
    def forward(self, input_ids: Any, positions: Any) -> Any: ...
    def compute_logits(self, hidden_states: Any) -> Any: ...


@functools.cache
def _base_config() -> Any:
    ModelRegistry.register_model(_ARCHITECTURE, _Weightless)
    description = {
        "architectures": [_ARCHITECTURE],
        "model_type": "llama",
        "hidden_size": HIDDEN_SIZE,
        "vocab_size": VOCAB_SIZE,
        "head_dim": 8,
        "num_attention_heads": 8,
        "num_hidden_layers": 8,
        "max_position_embeddings": MAX_MODEL_LEN,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(description))
        model = configs.ModelConfig(model=folder, dtype="float32", skip_tokenizer_init=True)
        config = configs.VllmConfig(model_config=model, device_config=configs.DeviceConfig("cpu"))
    model.stage_id = 0  # vllm-omni's schedulers read it.
    # Only some releases have cache kinds registered.
    if hasattr(managers, "register_all_kvcache_specs"):
        managers.register_all_kvcache_specs(config)
    return config


@functools.cache
def _speculative_config(draft_tokens: int, tp: int) -> Any:
    """The engine's checks of an EAGLE config would load its model."""
    config = configs.SpeculativeConfig(model="ngram", num_speculative_tokens=draft_tokens)
    chain = str([(0,) * depth for depth in range(1, draft_tokens + 1)])
    model, parallel = _base_config().model_config, _base_config().parallel_config
    return changed(
        config,
        method="eagle",
        draft_model_config=model,
        draft_parallel_config=parallel,
        draft_tensor_parallel_size=tp,
        speculative_token_tree=chain,
    )


@functools.cache
def _model_config(recurrent: bool, pooling: bool, images: bool, mrope: bool) -> Any:
    config = _base_config().model_config
    config = changed(config, _model_info=dataclasses.replace(config._model_info, is_hybrid=recurrent))
    if pooling:
        config = changed(config, runner_type="pooling", pooler_config=configs.PoolerConfig())
    if images:
        importlib.import_module(f"{__package__}.server.media").install()
        config = changed(
            config,
            multimodal_config=configs.MultiModalConfig(mm_processor_cache_gb=0),
            hf_config=changed(config.hf_config, image_token_id=IMAGE_TOKEN),
            _supports_multimodal_inputs=True.__bool__,
        )
    if mrope:
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        described = changed(config.hf_config, rope_parameters=rope)
        config = changed(config, hf_config=described, hf_text_config=described)
    return config


def is_scripted_multimodal(model_config: Any) -> bool:
    return model_config.is_multimodal_model and model_config.architectures == [_ARCHITECTURE]


def _lora_config(max_loras: int) -> Any:
    return configs.LoRAConfig(max_loras=max_loras, lora_dtype=torch.float32)


def changed(config: Any, **values: Any) -> Any:
    changed = copy.copy(config)
    vars(changed).update(values)
    return changed


def make_config(setup: Setup) -> Any:
    """A `VllmConfig`. Its checks are not run again, since they ask for the devices of each rank."""
    base = _base_config()
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(setup.uses_v2_runner))  # The config reads it each time.
    return changed(
        base,
        model_config=_model_config(setup.recurrent, setup.pooling, bool(setup.encoder_cache), setup.mrope),
        scheduler_config=changed(
            base.scheduler_config,
            async_scheduling=setup.async_scheduling,
            policy=setup.policy,
            scheduler_cls=setup.scheduler,
            enable_chunked_prefill=True,
            max_num_seqs=setup.max_running,
            max_num_batched_tokens=setup.token_budget,
            max_num_scheduled_tokens=setup.token_budget,
            long_prefill_token_threshold=setup.long_prefill_threshold,
            encoder_cache_size=setup.encoder_cache,
        ),
        cache_config=changed(
            base.cache_config,
            block_size=setup.block_size,
            num_gpu_blocks=setup.pool + 1,
            num_gpu_blocks_override=setup.pool + 1,
            mamba_block_size=setup.recurrent_block_size,
            mamba_cache_mode="align" if setup.recurrent and setup.prefix_caching else "none",
            enable_prefix_caching=setup.prefix_caching,
        ),
        parallel_config=changed(
            base.parallel_config,
            pipeline_parallel_size=setup.pp,
            tensor_parallel_size=setup.tp,
            world_size=setup.pp * setup.tp,
        ),
        speculative_config=_speculative_config(setup.draft_tokens, setup.tp) if setup.draft_tokens else None,
        lora_config=_lora_config(setup.max_loras) if setup.max_loras else None,
        kv_transfer_config=configs.KVTransferConfig(**setup.transfer) if setup.transfer else None,
        additional_config=setup.additional_config,
    )


def attention_layer(block_size: int, window: int | None, heads: int = 1) -> Any:
    """What a layer tells the engine about its cache."""
    shape = {"block_size": block_size, "num_kv_heads": heads, "head_size": 1, "dtype": torch.float32}
    policy = {"sliding_window": window} if window else {}
    if hasattr(caches, "FullAttentionSpec"):
        spec = caches.SlidingWindowSpec if window else caches.FullAttentionSpec
        return spec(**shape, **policy)
    # The newest releases keep the policy apart from the layout.
    manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
    config = caches.ManagerConfig(manager, manager.Params(**policy))
    return caches.KVCacheLayerConfig(config, caches.AttentionSpec(**shape))


def cache_group(layers: Sequence[str], block_size: int, window: int | None = None) -> Any:
    layer = attention_layer(block_size, window)
    if hasattr(caches, "FullAttentionSpec"):
        return caches.KVCacheGroupSpec(list(layers), layer)
    return caches.KVCacheGroup.from_layers(dict.fromkeys(layers, layer))


def make_cache_config(setup: Setup) -> Any:
    groups = [cache_group([f"layer.{i}"], setup.block_size, window) for i, window in enumerate(setup.windows)]
    return caches.KVCacheConfig(num_blocks=setup.pool + 1, kv_cache_tensors=[], kv_cache_groups=groups)


def make_scheduler(setup: Setup) -> Any:
    """A scheduler on its own, for a test that plays the engine core itself."""
    config = make_config(setup)
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=make_cache_config(setup),
        structured_output_manager=StructuredOutputManager(config),
        block_size=setup.block_size,
    )


kv_cache_utils.init_none_hash(sha256)


def make_request(
    setup: Setup,
    request_id: str,
    prompt: list[int],
    max_tokens: int | None,
    sampling: dict[str, Any] | None = None,
    **arguments: Any,
) -> Any:
    """With no `max_tokens`, an embedding request. `arguments` go to `Request`."""
    pooling = max_tokens is None
    # Looked up late, since importing vllm-omni rebinds it.
    return requests.Request(
        request_id=request_id,
        prompt_token_ids=list(prompt),
        sampling_params=None if pooling else SamplingParams(max_tokens=max_tokens, **(sampling or {})),
        pooling_params=PoolingParams(task="embed") if pooling else None,
        block_hasher=kv_cache_utils.get_request_block_hasher(setup.block_size, sha256),
        **arguments,
    )


def model_output(request_ids: list[str], **values: Any) -> Any:
    """A `ModelRunnerOutput`. The newest releases have no index by request id."""
    if any(field.name == "req_id_to_index" for field in dataclasses.fields(outputs.ModelRunnerOutput)):
        values["req_id_to_index"] = {request_id: index for index, request_id in enumerate(request_ids)}
    return outputs.ModelRunnerOutput(req_ids=request_ids, **values)


def free_blocks(scheduler: Any) -> int:
    return scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
