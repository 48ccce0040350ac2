"""vLLM's `HF3FSKVConnector`."""
