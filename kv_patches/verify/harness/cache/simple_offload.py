"""`SimpleCPUOffloadConnector`. Its backend, which copies on a thread, is scripted."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from vllm.v1.simple_kv_offload import worker as simple_worker

from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.simulation import (
    GARBAGE,
    BlockCopy,
    CacheOptions,
    CacheSimulation,
    CopyStream,
    StoredBlock,
)
from kv_patches.verify.harness.server import device
from kv_patches.verify.harness.simulation import Scenario

_HASH_BYTES = 32


class ScriptedBackend:
    def __init__(self) -> None:
        self.slots: dict[int, dict[str, Any]] = {}

    def init(self, *caches_and_streams: object) -> None: ...
    def shutdown(self) -> None: ...

    def connect(self, simulation: CacheSimulation, layers: list[tuple[int, Any]]) -> None:
        self._simulation, self._layers = simulation, [layer for _, layer in layers]
        self._saves, self._loads = CopyStream(simulation, 0), CopyStream(simulation, 0)

    def launch_copy(
        self,
        sources: list[int],
        targets: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[tuple[int, BlockCopy]],
        wait_event: object = None,
    ) -> None:
        def move(succeeds: bool) -> None:
            for source, target in zip(sources, targets, strict=True):
                if is_store:
                    self.slots[target] = {layer.name: layer.cache[source].copy() for layer in self._layers}
                    continue
                self._simulation.loaded_blocks += 1
                for layer in self._layers:
                    layer.cache[target] = self.slots.get(source, {}).get(layer.name, GARBAGE)

        events_list.append((event_idx, (self._saves if is_store else self._loads).launch(move)))


class SimpleOffloadSimulation(CacheSimulation):
    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        with (
            mock.patch.dict(
                vars(simple_worker), DmaCopyBackend=ScriptedBackend, pin_tensor=device.do_nothing
            ),
            mock.patch.object(device.Stream, "priority_range", lambda: (0, 0), create=True),
        ):
            super().__init__(scenario, options)
        self.manager = self.cache.scheduler_manager
        self.backends = [worker.worker_handler._backend for worker, _ in self.workers]
        for backend, (_, layers) in zip(self.backends, self.workers, strict=True):
            backend.connect(self, layers)
        self._published: list[tuple[bytes, int]] = []
        wrap(self.manager.cpu_block_pool.cached_block_hash_to_block, "insert", self._publish)

    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        block_bytes = 8 * setup.block_size  # Two float32 for each token.
        extra = {
            "cpu_bytes_to_use": (1 + self.options.blocks) * block_bytes * setup.pp,
            **dict(self.options.extra),
        }
        return {"kv_connector": "SimpleCPUOffloadConnector", "kv_connector_extra_config": extra}

    def _publish(self, insert: Callable[[bytes, Any], None], key: bytes, block: Any) -> None:
        self._published.append((key, block.block_id))
        insert(key, block)

    def new_blocks(self) -> Iterator[StoredBlock]:
        published, self._published = self._published, []
        for key, slot in published:
            tokens, group = self.prefix(key[:_HASH_BYTES]), int.from_bytes(key[_HASH_BYTES:], "big")
            for backend, (_, layers) in zip(self.backends, self.workers, strict=True):
                yield from (
                    StoredBlock(tokens, backend.slots[slot][each.name]) for at, each in layers if at == group
                )

    def leak(self) -> str | None:
        pool = self.manager.cpu_block_pool
        if taken := pool.num_gpu_blocks - 1 - pool.get_num_free_blocks():
            return f"{taken} of its own blocks"
        if requests := self.manager._reqs_to_load.keys() | self.manager._reqs_to_store.keys():
            return f"the state of the requests {sorted(requests)}"
        return None
