"""The check of a hand-off, which the connectors share, and each connector's terms for it.

Those of vLLM's Mooncake connector and of the layerwise one are the `parameters.py` of their own folders.
"""
