"""`MooncakeStoreConnector` and `AscendStoreConnector` in a `CacheSimulation`.

Both halves of the connector are real, with their transfer threads and their lookup socket. Mooncake's
client is scripted.
"""
