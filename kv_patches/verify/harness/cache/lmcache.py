"""vLLM's own `LMCacheMPConnector`. The `lmcache` package, with its adapters and its server, is scripted.

The adapters answer as those of lmcache 0.4 do. A lookup locks its chunks until they are loaded or freed.
"""

import contextlib
import functools
import importlib
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector

from kv_patches.engine.addresses import CONNECTORS
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.simulation import (
    GARBAGE,
    BlockCopy,
    CacheOptions,
    CacheSimulation,
    CopyStream,
    StoredBlock,
)
from kv_patches.verify.harness.simulation import Scenario

Prefix = tuple[int, ...]


@dataclass
class LoadStoreOp:
    token_ids: list[int]
    block_ids: list[int]
    start: int = 0
    end: int = 0
    skip_first_n_tokens: int = 0

    def __len__(self) -> int:
        return len(self.block_ids)


class _ScriptedAdapter:
    simulation: "LMCacheSimulation"

    def __init__(self, *args: object, **kwargs: object) -> None: ...

    def num_blocks_per_chunk(self) -> int:
        return self.simulation.options.chunk


class LookupAdapter(_ScriptedAdapter):
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.lookups: dict[str, tuple[int, int]] = {}
        """The tokens that were found, and the tick from which that is known."""
        self._salts: dict[str, str] = {}

    def maybe_submit_lookup_request(
        self, request_id: str, token_ids: list[int], cache_salt: str = ""
    ) -> None:
        server = self.simulation
        if request_id not in self.lookups:
            found, self._salts[request_id] = 0, cache_salt
            for key in server.keys(token_ids, 0, len(token_ids)):
                if not all(key in worker.worker_adapter.values for worker, _ in server.workers):
                    break
                server.locks[key] += len(server.workers)
                found = len(key)
            self.lookups[request_id] = found, server.tick + server.luck.randint(0, 1)

    def check_lookup_result(self, request_id: str) -> int | None:
        found, known_at = self.lookups[request_id]
        return found if self.simulation.tick >= known_at else None

    def cleanup_lookup_result(self, request_id: str) -> None:
        self.lookups.pop(request_id, None)

    def free_lookup_locks(
        self, token_ids: list[int], start: int, end: int, request_id: str, cache_salt: str = ""
    ) -> None:
        if cache_salt != self._salts.get(request_id, cache_salt):
            return  # They are other chunks.
        for key in self.simulation.keys(token_ids, start, end):
            self.simulation.locks[key] -= len(self.simulation.workers)

    def end_session(self, request_id: str) -> None: ...
    def report_block_allocations(self, records: object) -> None: ...


class _Future:
    """A worker that keeps asking is waiting, and the server goes on in the meantime."""

    def __init__(self, copy: BlockCopy) -> None:
        self.copy, self._asked = copy, 0

    def query(self) -> bool:
        self._asked += 1
        if self._asked > 25:
            self.copy.synchronize()
        return self.copy.done


class CopyAdapter(_ScriptedAdapter):
    use_mla, is_healthy = False, True

    def connect(self, simulation: "LMCacheSimulation", layer: Any) -> None:
        self.simulation, self._layer = simulation, layer
        self.values: dict[Prefix, list[Any]] = {}
        self.store_futures: dict[str, _Future] = {}
        self._loading: dict[str, tuple[BlockCopy, list[int]]] = {}
        self._finished: set[str] = set()
        self._failed: set[int] = set()
        self._saves = CopyStream(simulation, simulation.options.failing_saves)
        self._loads = CopyStream(simulation, simulation.options.failing_loads)

    def register_kv_caches(self, kv_caches: object) -> None: ...
    def shutdown(self) -> None: ...

    def _chunks(self, op: LoadStoreOp) -> Iterator[tuple[Prefix, list[int]]]:
        count = self.num_blocks_per_chunk()
        for index, key in enumerate(self.simulation.keys(op.token_ids, op.start, op.end)):
            yield key, op.block_ids[index * count : (index + 1) * count]

    def _store(self, op: LoadStoreOp, succeeds: bool) -> None:
        size = self._layer.block_size
        for key, blocks in self._chunks(op):
            if succeeds and key not in self.values:
                self.values[key] = values = [self._layer.cache[block].copy() for block in blocks]
                ends = range(len(key) - (len(blocks) - 1) * size, len(key) + 1, size)
                self.simulation.stored += map(StoredBlock, (key[:end] for end in ends), values)

    def _retrieve(self, op: LoadStoreOp, succeeds: bool) -> None:
        pairs: list[tuple[int, Any]] = []
        for key, blocks in self._chunks(op):
            self.simulation.locks[key] -= 1
            pairs += zip(blocks, self.values[key], strict=False)
        for block, value in pairs[op.skip_first_n_tokens // self._layer.block_size :]:
            self._layer.cache[block] = value if succeeds else GARBAGE
            self.simulation.loaded_blocks += 1

    def batched_submit_store_requests(
        self, request_ids: list[str], ops: list[LoadStoreOp], event: object, cache_salts: object = None
    ) -> None:
        for request_id, op in zip(request_ids, ops, strict=True):
            self.store_futures[request_id] = _Future(self._saves.launch(functools.partial(self._store, op)))

    def batched_submit_retrieve_requests(
        self, request_ids: list[str], ops: list[LoadStoreOp], event: object, cache_salts: object = None
    ) -> None:
        for request_id, op in zip(request_ids, ops, strict=True):
            self._loading[request_id] = (
                self._loads.launch(functools.partial(self._retrieve, op)),
                op.block_ids,
            )

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        self.store_futures = {name: each for name, each in self.store_futures.items() if not each.copy.done}
        self._finished |= finished_req_ids
        saved = self._finished - self.store_futures.keys()
        self._finished -= saved
        loaded = {
            name: self._loading.pop(name) for name, (copy, _) in list(self._loading.items()) if copy.done
        }
        self._failed.update(*(blocks for copy, blocks in loaded.values() if not copy.succeeds))
        return saved, set(loaded)

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed = self._failed, set()
        return failed


@contextlib.contextmanager
def stand_ins(modules: dict[str, dict[str, object]]) -> Iterator[None]:
    """In place of `lmcache`, installed or not, for the length of an import."""
    installed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "lmcache"}
    names = {name.rsplit(".", depth)[0] for name in modules for depth in range(name.count(".") + 1)}
    for name in names:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(modules.get(name, {}), __path__=[])
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(installed)


@functools.cache
def connector_module() -> ModuleType:
    adapters = {
        "LMCacheMPSchedulerAdapter": LookupAdapter,
        "LMCacheMPWorkerAdapter": CopyAdapter,
        "LoadStoreOp": LoadStoreOp,
        "ParallelStrategy": _ScriptedAdapter,
    }
    with stand_ins(
        {
            "lmcache.utils": {"init_logger": logging.getLogger},
            "lmcache.integration.vllm.utils": {"mla_enabled": lambda model_config: False},
            "lmcache.integration.vllm.vllm_multi_process_adapter": {**adapters},
            "lmcache.v1.multiprocess.custom_types": {"RequestAllocationRecord": SimpleNamespace},
        }
    ):
        return importlib.import_module(f"{CONNECTORS}.lmcache_mp_connector")


class LMCacheSimulation(CacheSimulation):
    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        connector_module()
        # In place of --disable-hybrid-kv-cache-manager, which MultiConnector asks for with this child.
        with mock.patch.dict(vars(multi_connector), supports_hma=lambda connector: True):
            super().__init__(scenario, options)
        vars(self.scheduler.connector)["_all_support_hma"] = False
        self.locks: Counter[Prefix] = Counter()
        self.stored: list[StoredBlock] = []
        self.cache.scheduler_adapter.simulation = self
        for worker, [(_, layer)] in self.workers:
            worker.worker_adapter.connect(self, layer)

    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        return {"kv_connector": "LMCacheMPConnector"}

    def keys(self, tokens: Sequence[int], start: int, end: int) -> list[Prefix]:
        """Of the whole chunks between the two."""
        size = self.options.chunk * self.setup.block_size
        return [tuple(tokens[:stop]) for stop in range(start + size, end + 1, size)]

    def new_blocks(self) -> list[StoredBlock]:
        stored, self.stored = self.stored, []
        return stored

    def leak(self) -> str | None:
        if locked := sum(count != 0 for count in self.locks.values()):
            return f"the locks of {locked} chunks"
        if requests := self.cache.request_trackers.keys() | self.cache.scheduler_adapter.lookups.keys():
            return f"the state of the requests {sorted(requests)}"
        return None
