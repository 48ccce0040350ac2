"""A prefill and a decode server behind a router, for the check of a hand-off."""
