"""CPU attention on a cache in FlashAttention's shape, which Mooncake needs on 0.18, 0.23 and 0.24."""

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from torch_cpu_platform.platform import RELEASE

KEYS_APART_FROM_VALUES = RELEASE == (0, 18)


def _in_cpu_shape(kv_cache):
    if not kv_cache.numel():
        return kv_cache
    if KEYS_APART_FROM_VALUES:
        return kv_cache.transpose(2, 3)
    # The order within a block is then the CPU's, so both servers need the same TP size.
    blocks, _, block_size, heads, _ = kv_cache.shape
    return kv_cache.view(blocks, heads, block_size, -1)


class FlashLayoutImpl(CPUAttentionBackendImpl):
    def forward(self, layer, query, key, value, kv_cache, *args, **kwargs):
        return super().forward(layer, query, key, value, _in_cpu_shape(kv_cache), *args, **kwargs)

    def do_kv_cache_update(self, layer, key, value, kv_cache, *args, **kwargs):
        return super().do_kv_cache_update(layer, key, value, _in_cpu_shape(kv_cache), *args, **kwargs)


class FlashLayoutBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return FlashLayoutImpl

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, cache_dtype_str="auto"):
        leading = (2, num_blocks) if KEYS_APART_FROM_VALUES else (num_blocks, 2)
        return *leading, block_size, num_kv_heads, head_size
