"""Two servers of the NIXL fleet."""

from typing import Any

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.handoff.completions import Body, CompletionCall
from kv_patches.verify.harness.handoff.pairs import SETUP, RoutedPair, unchecked
from kv_patches.verify.harness.nixl.fleet import Fleet

TO_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


class RoutedNixl(RoutedPair):
    def __init__(self, setup: Setup = SETUP, stock: str = "", **options: Any) -> None:
        """`stock` is the role of a server without the check. `options` are those of `Fleet.start`."""
        super().__init__()
        self.fleet = self.enter_context(Fleet(real_library=False))
        for role in ("kv_producer", "kv_consumer"):
            with unchecked(stock == role):
                self.fleet.start(role, setup, **options)
        self.prefill, self.decode = (node.server for node in self.fleet.nodes)

    def step(self) -> None:
        self.fleet.step()

    def hand_off(self, body: Body, **fields: Any) -> Any:
        return self.finish(self.post(self.prefill, {**body, "max_tokens": 1}, TO_PREFILL, **fields)).hand_off

    def route(self, to_prefill: Body, to_decode: Body | None = None) -> CompletionCall:
        return self.finish(self.post(self.decode, to_decode or to_prefill, self.hand_off(to_prefill)))
