"""Reproductions of the scheduler's faults. Block size is 4, and a job is (prompt tokens, max tokens)."""
