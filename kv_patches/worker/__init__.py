"""Per-rank reports and the life of a transfer."""
