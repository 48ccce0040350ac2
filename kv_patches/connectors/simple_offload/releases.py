"""What differs between the releases and the models of `SimpleCPUOffloadConnector`."""

from kv_patches.transfer.releases import lacks

IS_ABSENT = lacks("SimpleCPUOffloadConnector")
_IN_STREAM_ORDER = 1
"""CUDA's `CU_MEMCPY_SRC_ACCESS_ORDER_STREAM`."""


def attention_chunk(group: object) -> int:
    """The tokens in a chunk of a cache group with chunked local attention, and 1 for any other."""
    return getattr(group, "attention_chunk_size", 1)


def read_in_stream_order(backend: object) -> None:
    """Up to 0.23 a save tells CUDA that its source is stable, so CUDA may read it ahead of the stream."""
    if attributes := getattr(getattr(backend, "_store_params", None), "attrs", None):
        attributes.srcAccessOrder = _IN_STREAM_ORDER
