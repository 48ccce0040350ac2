"""Reproductions of the faults in block and port mapping."""
