"""Checks a running prefill/decode pair, for `kv-patches probe`."""
