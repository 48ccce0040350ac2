"""Stands for Mooncake's compiled client, and for the store behind it."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from random import Random

from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.stores.threads import is_transfer_thread, pause_until

NO_SPACE, NOT_FOUND, TRANSFER_FAILED, RPC_FAILED = -200, -704, -800, -900
Spans = list[list[int]]


class ScriptedMooncake:
    """A call on a transfer thread takes some steps, and moves its bytes at the last moment.

    A call that fails does so for some keys, or for all, or raises. The oldest keys make room for new ones.
    """

    def __init__(self, options: CacheOptions, luck: Random, clock: Callable[[], int]) -> None:
        self.values: dict[str, bytes] = {}
        self.puts: list[tuple[str, dict[int, bytes]]] = []
        """Each new key, with its bytes by the addresses that they came from."""
        self.has_master = self.has_slow_lookups = True
        self.thawed = threading.Event()
        """While it is clear, no lookup of the scheduler is answered."""
        self.thawed.set()
        self.stalled_reads: list[tuple[list[str], Spans, Spans]] | None = None
        """While it is a list, each get gives up after a minute and leaves its reads there."""
        self.stalled_s = 0.0
        self.loaded = self.failed_loads = self.lookups = 0
        self._options, self._luck, self._clock = options, luck, clock

    def setup(self, *settings: object, **named: object) -> int:
        return 0

    register_buffer = unregister_buffer = close = setup

    def remove_all(self, force: bool = False) -> int:
        self.values.clear()
        return 0

    def batch_is_exist(self, keys: list[str]) -> list[int]:
        self.lookups += 1
        if not is_transfer_thread():
            self.thawed.wait()
        elif self.has_slow_lookups:
            self._take_time()
        return [int(key in self.values) if self.has_master else RPC_FAILED for key in keys]

    def batch_put_from_multi_buffers(
        self, keys: list[str], buffers: Spans, sizes: Spans, config: object = None
    ) -> list[int]:
        self._take_time()
        results = list(self._results(len(keys), self._options.failing_saves, NO_SPACE))
        for key, addresses, lengths, result in zip(keys, buffers, sizes, results, strict=True):
            if not result and key not in self.values:
                pieces = list(map(ctypes.string_at, addresses, lengths))
                self.values[key] = b"".join(pieces)
                self.puts.append((key, dict(zip(addresses, pieces, strict=True))))
        while len(self.values) > self._options.blocks:
            del self.values[next(iter(self.values))]
        return results

    def batch_get_into_multi_buffers(self, keys: list[str], buffers: Spans, sizes: Spans) -> list[int]:
        self._take_time()
        self.failed_loads += 1
        if self.stalled_reads is not None:
            self.stalled_reads.append((keys, buffers, sizes))
            self.stalled_s += 60
            return [TRANSFER_FAILED] * len(keys)
        results = list(self._results(len(keys), self._options.failing_loads, NOT_FOUND))
        for index, key in enumerate(keys):
            if results[index] or key not in self.values:
                results[index] = results[index] or NOT_FOUND
                continue
            value, self.loaded = self.values[key], self.loaded + 1
            results[index] = len(value)
            for address, size in zip(buffers[index], sizes[index], strict=True):
                ctypes.memmove(address, value, size)
                value = value[size:]
        self.failed_loads -= min(results, default=0) >= 0
        return results

    def end_stall(self) -> None:
        reads, self.stalled_reads = self.stalled_reads, None
        for read in reads or ():
            self.batch_get_into_multi_buffers(*read)

    def _take_time(self) -> None:
        due = self._clock() + self._luck.choice(self._options.ticks)
        pause_until(lambda: self._clock() >= due)

    def _results(self, count: int, failing: float, error: int) -> Iterator[int]:
        fails = self._luck.random() < failing
        if fails and self._luck.random() < 0.2:
            raise RuntimeError("the store's client has failed")
        lost = self._luck.choice([range(count), [self._luck.randrange(count or 1)]]) if fails else ()
        return ((error * (index in lost) if self.has_master else RPC_FAILED) for index in range(count))
