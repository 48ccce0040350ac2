"""The connectors that carry tensors between vllm-omni's stages."""
