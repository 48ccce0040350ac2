"""vLLM's own connectors for LMCache. Those that the `lmcache` package brings are its makers' to mend."""
