"""What the package wraps on `ExampleHiddenStatesConnector`."""

from kv_patches.connectors.hidden_states.aborts import CONNECTOR, PATCH, save_nothing_unnamed

ROWS = (
    CONNECTOR.each(
        "request_finished(request, ...)", save_nothing_unnamed, PATCH, uses=["_request_filenames"]
    ),
)
