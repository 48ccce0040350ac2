"""vllm-ascend's `AscendStoreConnector`."""
