"""The faults of vllm-ascend's own schedulers. A server without vllm-ascend imports none of this."""
