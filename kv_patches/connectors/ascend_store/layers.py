"""The rules of `worker.ascend-store-failures` for `use_layerwise`, where each layer has keys of its own.

Stock ignores the result of such a get.

1. A get that fails or raises fails the loads that asked for its keys.
2. A put mixes the blocks of several requests, so a step's puts wait for one verdict of `stores.late_puts`.
"""

import weakref
from typing import Any

from kv_patches.connectors.ascend_store import failures, releases
from kv_patches.runtime import Inner, logger, state_of
from kv_patches.transfer.stores import late_gets, late_puts
from kv_patches.transfer.stores.protocols import Results, StoreMetadata


class LayerLoads:
    """The loads of the step that a worker is running."""

    def __init__(self, backend: Any, worker: Any) -> None:
        self.step: Any = None
        """Its metadata."""
        self._backend, self._worker = weakref.proxy(backend), weakref.proxy(worker)

    def get(self, inner: Inner[Results], keys: list[str], *spans: Any) -> Results:
        results = None
        try:
            results = late_gets.get(inner, (keys, *spans), self._backend.set_device)
        except Exception:
            logger.exception("kv-patches: the load of a layer from the store failed")
        if (
            failed := keys
            if results is None
            else [key for key, code in zip(keys, results, strict=False) if code]
        ):
            self.fail(failed)
        return results

    def fail(self, keys: list[str]) -> None:
        """A key has its block's hash as a field. If no load has one of those hashes, every load fails."""
        fields, size = set("@".join(keys).split("@")), releases.block_sizes(self._worker)[0]
        loads = [job for job in self.step.requests if job.load_spec and job.load_spec.can_load]

        def has_asked(load: Any) -> bool:
            hashes = load.block_hashes[load.load_spec.vllm_cached_tokens // size :]
            return any((each if isinstance(each, str) else each.hex()) in fields for each in hashes)

        for load in list(filter(has_asked, loads)) or loads:
            failures.note_failure(self._worker, load)


def loads_of(backend: object, worker: Any = None) -> LayerLoads | None:
    return LayerLoads(backend, worker) if worker.use_layerwise else None


def _of(owner: Any) -> Any:
    """The `LayerLoads` of a worker or of one of its threads."""
    return state_of(owner.m_store, loads_of)


def start(inner: Inner[None], worker: object, metadata: StoreMetadata) -> None:
    _of(worker).step = metadata
    inner(metadata)


class LayerSaves:
    """Tells a sending thread which step each of its jobs is from."""

    def __init__(self, thread: object) -> None:
        self._loads = _of(thread)
        self._steps: dict[int, object] = {}
        """By the `id` of a job, which is a list."""

    def queue(self, add: Inner[None], job: object) -> None:
        self._steps[id(job)] = self._loads.step
        add(job)

    def run(self, handle: Inner[None], job: object) -> None:
        late_puts.follow(self._steps.pop(id(job), None))
        handle(job)
