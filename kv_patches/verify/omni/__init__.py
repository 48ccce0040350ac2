"""The reproductions of the vllm-omni patches."""
