"""vLLM's `NixlConnector`."""
