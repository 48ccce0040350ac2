"""Prefill and decode servers with both halves of vLLM's `MooncakeConnector`, in one thread.

The schedulers, the connectors, the bootstrap server's handlers and the bytes in the caches are real.
The sockets, the transfer engine, the clock and the forward pass are scripted.
"""
