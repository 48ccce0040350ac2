"""vLLM 0.18's CPU attention on a cache in FlashAttention's shape, the only one that its Mooncake takes."""

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class FlashLayoutImpl(CPUAttentionBackendImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs):
        if attn_metadata is not None:
            kv_cache = kv_cache.transpose(2, 3)
        return super().forward(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)


class FlashLayoutBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return FlashLayoutImpl

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str="auto"):
        return 2, num_blocks, block_size, num_kv_heads, head_size
