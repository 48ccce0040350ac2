"""vLLM's `MultiConnector`."""
