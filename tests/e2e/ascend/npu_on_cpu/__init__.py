"""Runs vllm-ascend's own platform, worker, runner, attention backends and connectors with no NPU.

Only what Huawei's libraries supply is replaced: the operators by PyTorch, the device by the CPU, HCCL by
Gloo, and Mooncake's Ascend transport by its TCP one. An operator that `operators.py` lacks raises when it is
called, so there is no sparse attention, no MoE, no quantization and no graph mode.

`fork_server.py` imports `installed` before vLLM, and a server's processes inherit it by forking.
"""
