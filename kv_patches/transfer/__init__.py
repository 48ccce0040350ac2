"""What the connectors' patches share: the hand-off check, failed and abandoned loads, and saves."""
