"""vllm-ascend's `MooncakeLayerwiseConnector`, whose prefill server writes to the decode server's blocks."""
