"""The caches that have no patch of their own, such as `HF3FSKVConnector` and `ExampleConnector`."""
