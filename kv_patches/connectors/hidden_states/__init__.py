"""vLLM's `ExampleHiddenStatesConnector`."""
