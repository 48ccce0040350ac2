"""vLLM's `MooncakeConnector`."""
