"""One vllm-omni stage as a server of its own."""
