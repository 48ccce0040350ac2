"""CPU attention on a cache in FlashAttention's shape, which Mooncake needs on 0.18 and 0.23."""

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from torch_cpu_platform.platform import RELEASE

KEYS_APART_FROM_VALUES = RELEASE == (0, 18)


class FlashLayoutImpl(CPUAttentionBackendImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs):
        if attn_metadata is not None and KEYS_APART_FROM_VALUES:
            kv_cache = kv_cache.transpose(2, 3)
        elif attn_metadata is not None:
            # The order within a block is then the CPU's, so both servers need the same TP size.
            blocks, _, block_size, heads, _ = kv_cache.shape
            kv_cache = kv_cache.view(blocks, heads, block_size, -1)
        return super().forward(layer, query, key, value, kv_cache, attn_metadata, *args, **kwargs)


class FlashLayoutBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return FlashLayoutImpl

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str="auto"):
        leading = (2, num_blocks) if KEYS_APART_FROM_VALUES else (num_blocks, 2)
        return *leading, block_size, num_kv_heads, head_size
