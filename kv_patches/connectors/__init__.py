"""One folder for each of the engines' KV connectors, and beside them what they share."""
