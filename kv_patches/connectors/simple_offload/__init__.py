"""vLLM's `SimpleCPUOffloadConnector`."""
