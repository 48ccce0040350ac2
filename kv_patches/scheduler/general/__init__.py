"""The rules that need no KV transfer: output in flight, sessions, and what the model runners expect."""
