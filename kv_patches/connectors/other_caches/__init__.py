"""The caches that have no patch of their own, such as FlexKV, UCM and `ExampleConnector`."""
