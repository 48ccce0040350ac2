"""The faults of vllm-omni's own scheduler. A server without vllm-omni imports none of this."""
