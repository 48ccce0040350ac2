"""Where KV lives under decode context parallelism, and the plan of a transfer. It imports no engine."""
