"""Makes what a step writes to the cache land as late as it can on a device.

A device runs its work in order, so each step sees the writes of those before it. A transfer runs beside
that work. While the engine has not waited for a step, a transfer reads what was there before the step, and
the step's writes land on top of what the transfer writes. A sync load waits for the device.
"""

from collections.abc import Callable
from typing import Any

from kv_patches.runtime import wrap
from kv_patches.verify.harness.peer import Peer

_NEVER_WRITTEN = -2
"""It is not 0, so that the zeroing of a fresh block is a write too."""


class LateDeviceWrites:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._layers = [layer for stage in peer.layers for _, layer in stage]
        for layer in self._layers:
            layer.cache[1:] = _NEVER_WRITTEN
        self._landed = self._snapshot()
        self._landed_by_next_step = self._snapshot()
        wrap(peer, "poll", self._poll)

    def _snapshot(self) -> list[Any]:
        return [layer.cache.copy() for layer in self._layers]

    def run_step(self, run: Callable[[], Any], is_followed: bool) -> Any:
        """`is_followed` says that the engine has sent the next step before it has this one's output."""
        self._landed_by_next_step = self._snapshot()
        outputs = run()
        self._landed = self._landed_by_next_step if is_followed else self._snapshot()
        return outputs

    def _poll(self, poll: Callable[[], None]) -> None:
        waits = [block for each in self._peer.open if each.is_sync for block in each.blocks]
        on_device = self._snapshot()
        for layer, landed, written in zip(self._layers, self._landed, on_device, strict=True):
            landed[waits] = written[waits]
            layer.cache[:] = landed
        poll()
        views = zip(self._snapshot(), self._landed, self._landed_by_next_step, on_device, strict=True)
        for layer, (polled, landed, soon, written) in zip(self._layers, views, strict=True):
            loaded, pending = polled != landed, written != landed
            layer.cache[:] = polled
            layer.cache[pending] = written[pending]
            landed[loaded] = soon[loaded] = polled[loaded]
