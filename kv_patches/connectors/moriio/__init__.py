"""vLLM's `MoRIIOConnector`."""
