"""Two servers with vLLM's Mooncake connector behind a router, on the network of `harness/mooncake`.

Their caches are the model runner's own, so that they can have windows, recurrent state and media.
"""

import itertools
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as module

from kv_patches.verify.harness.engine import Setup, changed
from kv_patches.verify.harness.handoff.completions import Body, CompletionCall
from kv_patches.verify.harness.handoff.pairs import SETUP, RoutedPair, unchecked
from kv_patches.verify.harness.mooncake.fleet import STEP_S, MooncakeFleet
from kv_patches.verify.harness.mooncake.network import make_bootstrap_server
from kv_patches.verify.harness.mooncake.transport import DataPath, MemoryEngine, engine_class
from kv_patches.verify.harness.nixl import ranks
from kv_patches.verify.harness.nixl.network import Host, Network
from kv_patches.verify.harness.server import executor
from kv_patches.verify.harness.server.core import Server

_BOOTSTRAP_PORT = 1


class RoutedMooncake(RoutedPair):
    def __init__(self, setup: Setup = SETUP, stock: str = "", beside: Any = None, **transfer: Any) -> None:
        """`stock` is the role of a server without the check. `beside` are siblings under `MultiConnector`."""
        super().__init__()
        self._transfer_ids = map("xfer-{}".format, itertools.count())
        self._network = self.enter_context(MooncakeFleet()).network
        self._network.bootstrap_servers[_BOOTSTRAP_PORT] = make_bootstrap_server(_BOOTSTRAP_PORT)
        self.transport = DataPath(self._network)
        scripted = {
            **engine_class(lambda: MemoryEngine(self.transport)),
            "get_mooncake_bootstrap_addr": lambda config: ("127.0.0.1", _BOOTSTRAP_PORT),
            "get_kv_cache_layout": lambda: "HND",
            "current_platform": mock.Mock(),
        }
        for patcher in (
            mock.patch.dict(vars(module), scripted),
            mock.patch.object(
                executor, "make_ranks", lambda *args: ranks.make_ranks(Network(False), Host(1), *args)
            ),
        ):
            self.enter_context(patcher)
        for name, role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
            config: dict[str, Any] = {"kv_connector": "MooncakeConnector", "kv_role": role}
            if beside is not None:
                children = {"connectors": [config, *beside]}
                config = {**config, "kv_connector": "MultiConnector", "kv_connector_extra_config": children}
            with unchecked(stock == role):
                server = Server(changed(setup, transfer=config | {"engine_id": name} | transfer))
            connector = server.executor.ranks[0].connector
            worker = vars(connector).get("_connectors", [connector])[0].connector_worker
            worker.shutdown = lambda: None  # It has no thread to end.
            setattr(self, name, server)

    def step(self) -> None:
        self._network.loop.advance(STEP_S)
        for server in (self.prefill, self.decode):
            if server.has_work:
                server.step()

    def legs(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `kv_transfer_params` for the prefill and the decode server."""
        named = {"transfer_id": next(self._transfer_ids)}
        source = {
            "remote_engine_id": "prefill",
            "remote_bootstrap_addr": f"http://127.0.0.1:{_BOOTSTRAP_PORT}",
        }
        return (
            {"do_remote_decode": True, "do_remote_prefill": False, **named},
            {"do_remote_decode": False, "do_remote_prefill": True, **named, **source},
        )

    def route(self, to_prefill: Body, to_decode: Body | None = None) -> CompletionCall:
        sending, pulling = self.legs()
        self.post(self.prefill, {**to_prefill, "max_tokens": 1}, sending)
        return self.finish(self.post(self.decode, to_decode or to_prefill, pulling))
