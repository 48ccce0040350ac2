"""vLLM's `OffloadingConnector`, which `--kv-offloading-size` turns on."""
