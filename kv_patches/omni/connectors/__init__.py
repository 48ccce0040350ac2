"""The connectors that carry tensors between vllm-omni's stages."""

from kv_patches.omni.connectors import (
    abort_leak,
    blocked_receiver,
    buffer_overrun,
    late_write,
    many_senders,
    pool_cleanup,
    shm_cleanup,
    shm_read,
    spinning_sender,
    store_return_code,
    store_soft_pin,
)
from kv_patches.runtime import Patch

PATCHES: tuple[Patch, ...] = (
    many_senders.PATCH,
    buffer_overrun.PATCH,
    blocked_receiver.PATCH,
    late_write.PATCH,
    spinning_sender.PATCH,
    pool_cleanup.PATCH,
    shm_read.PATCH,
    shm_cleanup.PATCH,
    abort_leak.PATCH,
    store_soft_pin.PATCH,
    store_return_code.PATCH,
)
