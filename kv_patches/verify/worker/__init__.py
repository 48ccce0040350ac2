"""Reproductions of the faults in the ranks' reports and in the life of a transfer."""
