"""Makes connectors report the loads that fail."""
