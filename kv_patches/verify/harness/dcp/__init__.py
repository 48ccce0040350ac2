"""Moves real bytes through Mooncake connectors, with one connector for each rank, and audits them."""
