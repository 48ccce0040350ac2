"""Everything that wraps the scheduler. Start at `adapter`, which calls the other files' rules in order."""
