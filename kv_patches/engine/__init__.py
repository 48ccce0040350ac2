"""The parts of vLLM that several areas touch: their shapes, their addresses, and the fields that we add."""
