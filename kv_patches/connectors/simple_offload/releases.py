"""What differs between the releases and the models of `SimpleCPUOffloadConnector`."""

from kv_patches.transfer.releases import lacks

IS_ABSENT = lacks("SimpleCPUOffloadConnector")


def attention_chunk(group: object) -> int:
    """The tokens in a chunk of a cache group with chunked local attention, and 1 for any other."""
    return getattr(group, "attention_chunk_size", 1)
