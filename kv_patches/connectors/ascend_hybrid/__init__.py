"""vllm-ascend's `MooncakeHybridConnector`."""
