"""`OffloadingConnector` with its real CPU cache manager. The spec's worker, which copies, is scripted."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from vllm.v1.kv_offload import cpu

from kv_patches.connectors.offloading.releases import reports_by_job
from kv_patches.engine.addresses import CONNECTORS
from kv_patches.runtime import state_of, wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.simulation import (
    GARBAGE,
    BlockCopy,
    CacheOptions,
    CacheSimulation,
    CopyStream,
    StoredBlock,
)
from kv_patches.verify.harness.server.model import Attention
from kv_patches.verify.harness.simulation import Scenario

HAS_GROUPS = hasattr(cpu, "__path__")
"""On 0.18 it takes one cache group, and a key is a block's hash."""
_SPECS = importlib.import_module(f"{cpu.__name__}.spec") if HAS_GROUPS else cpu
_WORKER = importlib.import_module(f"{CONNECTORS}.offloading{'.worker' if HAS_GROUPS else '_connector'}")
_HASH_BYTES = 32


class ScriptedCopier:
    """It lays blocks out in slots as the engine's own does. Up to 0.24 it is the handler of both ways."""

    def __init__(self) -> None:
        self.slots: dict[int, dict[tuple[str, int], Any]] = {}
        """The blocks in each, by layer and place in the chunk."""
        self._jobs: dict[int, BlockCopy] = {}

    def connect(self, simulation: CacheSimulation, layers: list[tuple[int, Any]]) -> None:
        self._simulation, self._layers, self._chunk = simulation, layers, simulation.options.chunk
        self._saves = CopyStream(simulation, simulation.options.failing_saves)
        self._loads = CopyStream(simulation, simulation.options.failing_loads)

    def _places(self, gpu: Any, cache: Any) -> list[tuple[Any, int, int, int]]:
        """Each block's layer, its id, its slot and its place there."""
        blocks, slots, places = gpu.block_ids.tolist(), cache.block_ids.tolist(), []
        sizes, firsts = (
            (gpu.group_sizes, gpu.block_indices) if HAS_GROUPS else ([len(blocks)], [-len(blocks)])
        )
        for group, (size, first) in enumerate(zip(sizes, firsts, strict=True)):
            skipped = first % self._chunk if size else 0
            for index, block in enumerate(blocks[:size]):
                slot, place = divmod(skipped + index, self._chunk)
                places += [(layer, block, slots[slot], place) for at, layer in self._layers if at == group]
            blocks, slots = blocks[size:], slots[-(-(skipped + size) // self._chunk) :]
        assert not slots, "the job has more slots than its blocks fill"
        return places

    def submit_store(self, job_id: int, gpu: Any, cache: Any) -> bool:
        places = self._places(gpu, cache)

        def move(succeeds: bool) -> None:
            self.slots.update({slot: {} for _, _, slot, _ in places})
            for layer, block, slot, place in places if succeeds else ():
                self.slots[slot][layer.name, place] = layer.cache[block].copy()

        self._jobs[job_id] = self._saves.launch(move)
        return True

    def submit_load(self, job_id: int, cache: Any, gpu: Any, expedited: bool = False) -> bool:
        places = self._places(gpu, cache)

        def move(succeeds: bool) -> None:
            self._simulation.loaded_blocks += len(places)
            for layer, block, slot, place in places:
                value = self.slots.get(slot, {}).get((layer.name, place), GARBAGE)
                layer.cache[block] = value if succeeds else GARBAGE

        self._jobs[job_id] = self._loads.launch(move)
        return True

    def transfer_async(self, job_id: int, spec: tuple[Any, Any]) -> bool:
        return (self.submit_store if spec[0].medium() == "GPU" else self.submit_load)(job_id, *spec)

    def get_finished(self) -> list[Any]:
        done = {job_id: self._jobs.pop(job_id) for job_id, copy in list(self._jobs.items()) if copy.done}
        unset = dict.fromkeys(("transfer_size", "transfer_time", "transfer_type", "fatal"))
        return [SimpleNamespace(job_id=at, success=copy.succeeds, **unset) for at, copy in done.items()]

    def wait(self, job_ids: set[int]) -> None:
        for job_id in job_ids & self._jobs.keys():
            self._jobs[job_id].synchronize()

    make_compute_wait = wait

    def start_deferred_setup(self) -> None: ...
    def shutdown(self) -> None: ...

    def is_ready(self) -> bool:
        return True


class ManagerRecord:
    """What the cache manager has been told. It lies beneath any patch's wrappers."""

    def __init__(self, manager: object) -> None:
        self.storing: dict[bytes, int] = {}
        """The slot of each key that is being stored."""
        self.published: dict[int, bytes] = {}
        """The key in each slot that has come to be offered."""
        self.pins = 0
        wrap(manager, "prepare_store", self._note_slots)
        wrap(manager, "complete_store", self._publish)
        wrap(manager, "prepare_load", functools.partial(self._pin, 1))
        wrap(manager, "complete_load", functools.partial(self._pin, -1))
        if hasattr(manager, "reset_cache"):
            wrap(manager, "reset_cache", self._forget)

    def _note_slots(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (output := prepare(*args, **kwargs)) is not None:
            keys = output.keys_to_store if HAS_GROUPS else output.block_hashes_to_store
            slots = output.store_spec.block_ids.tolist()
            self.storing.update(zip(keys, slots, strict=True))
            for slot in slots:
                self.published.pop(slot, None)
        return output

    def _publish(
        self, complete: Callable[..., None], keys: Iterable[bytes], *args: Any, **kwargs: Any
    ) -> None:
        slots = {self.storing.pop(key): key for key in keys if key in self.storing}
        if kwargs.get("success", True):
            self.published |= slots
        complete(keys, *args, **kwargs)

    def _pin(self, count: int, call: Callable[..., Any], keys: Iterable[bytes], *args: Any) -> Any:
        self.pins += count * len(keys := list(keys))
        return call(keys, *args)

    def _forget(self, reset: Callable[[], None]) -> None:
        self.storing, self.published, self.pins = {}, {}, 0
        reset()


class ScriptedSpec(_SPECS.CPUOffloadingSpec):  # type: ignore[name-defined]
    def __init__(self, *configs: Any) -> None:
        super().__init__(*configs)
        self.num_blocks = self.num_chunks = self.extra_config["slots"]
        self.copier = ScriptedCopier()

    @classmethod
    def get_extra_config_keys(cls, extra_config: dict[str, Any]) -> frozenset[str]:
        return frozenset(extra_config)

    def get_manager(self) -> Any:
        manager = super().get_manager()
        state_of(manager, ManagerRecord)
        return manager

    def get_worker(self, kv_caches: object) -> ScriptedCopier:
        return self.copier

    def get_handlers(self, *caches: object) -> Iterator[tuple[type, type, ScriptedCopier]]:
        yield _SPECS.GPULoadStoreSpec, _SPECS.CPULoadStoreSpec, self.copier
        yield _SPECS.CPULoadStoreSpec, _SPECS.GPULoadStoreSpec, self.copier


def _first_read(layer: Any, position: int) -> int:
    """No request that loads a chunk reads what lies before this, for the chunk's last `position`."""
    return int(layer.context(position).start) if isinstance(layer, Attention) else position


class OffloadingSimulation(CacheSimulation):
    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        super().__init__(scenario, options)
        self._record = state_of(self.cache.connector_scheduler.manager, ManagerRecord)
        self.copiers = [worker.connector_worker.spec.copier for worker, _ in self.workers]
        for copier, (_, layers) in zip(self.copiers, self.workers, strict=True):
            copier.connect(self, layers)

    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        extra = {
            "spec_name": ScriptedSpec.__name__,
            "spec_module_path": __name__,
            "cpu_bytes_to_use": 1 << 20,
            "slots": self.options.blocks // self.options.chunk,
            "block_size": self.options.chunk * setup.block_size,
            **dict(self.options.extra),
        }
        return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}

    def step(self) -> None:
        # The newest releases give the copier addresses in place of block ids.
        by_id = mock.patch.dict(vars(_WORKER), resolve_device_pointers=lambda spec, caches: spec)
        with by_id if hasattr(_WORKER, "resolve_device_pointers") else contextlib.nullcontext():
            super().step()

    def new_blocks(self) -> Iterator[StoredBlock]:
        # Up to 0.20 a preempted request's keys are offered at once, and the next step waits for their copies.
        if not reports_by_job(self.cache.connector_scheduler) and self.server.has_work:
            return
        published, self._record.published = self._record.published, {}
        size, chunk = self.setup.block_size, self.options.chunk
        for slot, key in published.items():
            tokens, group = self.prefix(key[:_HASH_BYTES]), int.from_bytes(key[_HASH_BYTES:], "big")
            for copier, (_, layers) in zip(self.copiers, self.workers, strict=True):
                for layer in (layer for at, layer in layers if at == group):
                    for place in range(chunk):
                        end = len(tokens) - (chunk - 1 - place) * size
                        if end > _first_read(layer, len(tokens) - 1):
                            missing = np.full((size, 2), GARBAGE)
                            yield StoredBlock(
                                tokens[:end], copier.slots.get(slot, {}).get((layer.name, place), missing)
                            )

    def leak(self) -> str | None:
        state = vars(self.cache.connector_scheduler)
        if requests := state["_req_status" if "_req_status" in state else "_requests"]:
            return f"the state of the requests {sorted(requests)}"
        if self._record.storing or self._record.pins:
            return f"{len(self._record.storing)} slots for saves and {self._record.pins} for loads"
        return None
