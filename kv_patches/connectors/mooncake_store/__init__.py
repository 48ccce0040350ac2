"""vLLM's `MooncakeStoreConnector`."""
