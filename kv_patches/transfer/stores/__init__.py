"""What vLLM's `MooncakeStoreConnector` and vllm-ascend's `AscendStoreConnector` share.

The first was adapted from the second, so they have the same parts and the same faults.
"""
