"""vllm-ascend's `MooncakeConnectorV1`, and the decode server's first step on the KV that it has loaded."""
