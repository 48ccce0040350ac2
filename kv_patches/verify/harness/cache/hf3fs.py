"""`HF3FSKVConnector` with both halves. Its threads' tasks, which need CUDA and 3FS, are scripted."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from kv_patches.connectors.hf3fs.transfers import MODULE, NAME
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import wrap
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.cache.simulation import (
    GARBAGE,
    CacheOptions,
    CacheSimulation,
    CopyStream,
    StoredBlock,
)
from kv_patches.verify.harness.server.device import do_nothing
from kv_patches.verify.harness.simulation import Scenario

hf3fs = importlib.import_module(MODULE)


class HF3FSSimulation(CacheSimulation):
    """One rank, and a model with one layer."""

    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        self.pages: dict[str, Any] = {}
        self._tokens: dict[str, list[int]] = {}
        self._new_keys: list[str] = []
        service = mock.Mock(batch_key_exists=lambda keys: [key in self.pages for key in keys])
        parts: Any = {"signal": mock.Mock(), "atexit": mock.Mock(), "Hf3fsMetadataClient": lambda: service}
        with (
            mock.patch.multiple(hf3fs, **parts),
            mock.patch.object(hf3fs.HF3FSKVConnector, "register_kv_caches", do_nothing),
        ):
            super().__init__(scenario, options)
        [(worker, [(_, self._layer)])] = self.workers
        unused = ("_device", "_dtype", "_shape_per_page", "_bytes_per_page", "_rank")
        vars(worker).update(dict.fromkeys(unused, 0))
        no_threads: Any = {
            name: do_nothing for name in vars(hf3fs.AsyncOperationManager) if name.startswith("_init_")
        }
        with mock.patch.multiple(hf3fs.AsyncOperationManager, **no_threads):
            worker._async_manager = manager = hf3fs.AsyncOperationManager(worker)
        for name, failing, move in (("save", 0.0, self._save), ("load", options.failing_loads, self._load)):
            launch = functools.partial(_launch, CopyStream(self, failing), move)
            setattr(manager, f"_{name}_queue", mock.Mock(put=launch))
        wrap(worker, "_generate_block_hashes", self._note_keys)

    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        return {"kv_connector": NAME}

    def _note_keys(self, make: Any, token_ids: list[int], start_block_id: int) -> list[str]:
        keys: list[str] = make(token_ids, start_block_id)
        for index, key in enumerate(keys, start_block_id + 1):
            self._tokens[key] = token_ids[: index * self.setup.block_size]
        return keys

    def _save(self, block: int, key: str, succeeds: bool) -> None:
        self.pages[key] = self._layer.cache[block].copy()
        self._new_keys.append(key)

    def _load(self, block: int, key: str, succeeds: bool) -> None:
        self.loaded_blocks += 1
        self._layer.cache[block] = self.pages[key] if succeeds else GARBAGE

    def step(self) -> None:
        with mock.patch("torch.cuda.Event"), mock.patch("torch.Event"), wrap(SaveHolds, "wait", self._hurry):
            super().step()

    def _hurry(self, wait: Any, _: SaveHolds, blocks: object, seconds: float) -> bool:
        for stream in self.streams if seconds else ():
            while stream.queue:
                stream.run_next()
        return bool(wait(blocks, seconds))

    def new_blocks(self) -> Iterator[StoredBlock]:
        keys, self._new_keys = self._new_keys, []
        return (StoredBlock(self._tokens[key], self.pages[key]) for key in keys)

    def leak(self) -> str | None:
        return None


def _launch(stream: CopyStream, move: Any, task: tuple[Any, ...]) -> None:
    _, blocks, keys, future, *from_0_36 = task

    def run(succeeds: bool) -> None:
        for block, key in zip(blocks, keys, strict=True):
            move(block, key, succeeds)
        future.set_result(succeeds)

    copy = stream.launch(run)
    for gather in from_0_36[1:]:  # The worker waits for a preempted request's saves by their events.
        gather.cuda_event = copy
        gather.enqueued.set()
