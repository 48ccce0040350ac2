"""Stand-ins for Huawei's `torch_npu`, so that vllm-ascend's own classes run on CPU tensors."""


def install_stand_ins() -> None:
    """Call it before the first import of vllm_ascend."""
