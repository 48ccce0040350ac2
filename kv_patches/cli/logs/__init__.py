"""Finds the known faults in a server's log, for `kv-patches explain`."""
