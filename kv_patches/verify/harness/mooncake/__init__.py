"""Prefill and decode servers with both halves of vLLM's `MooncakeConnector`, in one thread.

The engine cores, the model runners, the connectors, the bootstrap server's handlers and the bytes in the
caches are real. The sockets, the transfer engine, the clock and the forward pass are scripted.

`fleet` has the servers, and `sharded` workers with DCP. `handoff/mooncake.py` puts a router before a pair.
"""

import importlib.util
import sys
from types import SimpleNamespace

# Some releases refuse to import the connector without the library.
if "mooncake.engine" not in sys.modules and importlib.util.find_spec("mooncake") is None:
    sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=None)  # type: ignore[assignment]
