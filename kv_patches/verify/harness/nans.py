"""A model that overflows at one token, on a server that counts NaNs."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.server.model import STATE, Attention, BatchRow, ScriptedModel
from kv_patches.verify.harness.simulation import Simulation

_NAN = -7
"""The state that stands for NaN, since the scripted layers compute with integers."""


@contextlib.contextmanager
def overflow_after(*prefixes: tuple[int, ...]) -> Iterator[None]:
    """The KV of each prefix's last token is NaN. So are the KV and logits of each token that reads one."""
    overflowing = {answers.states(prefix)[-1] for prefix in prefixes}

    def run(inner: Any, layer: Attention, row: BatchRow, hidden: list[list[int]]) -> None:
        blocks, offsets = np.divmod(np.array(layer.context(row.context), int), layer.block_size)
        is_nan = np.isnan(layer.cache[np.array(row.table, int)[blocks], 0, offsets]).any()
        came_as_nan = {index for index in row.tokens if hidden[index][STATE] == _NAN}
        if not is_nan:
            inner(row, hidden)
        for index, slot in zip(row.tokens, row.slots, strict=True):
            if is_nan := is_nan or index in came_as_nan or hidden[index][STATE] in overflowing:
                hidden[index][STATE] = _NAN
                layer.cache[slot // layer.block_size, 0, slot % layer.block_size] = np.nan

    def compute_logits(inner: Any, model: ScriptedModel, hidden_states: Any) -> Any:
        return inner(hidden_states).masked_fill(hidden_states[:, STATE, None] == _NAN, np.nan)

    v2_kernel = importlib.import_module("vllm.v1.worker.gpu.metrics.logits")
    with (
        mock.patch.dict(vars(v2_kernel), libdevice=SimpleNamespace(isnan=np.isnan)),
        mock.patch.dict(os.environ, VLLM_COMPUTE_NANS_IN_LOGITS="1"),
        wrap(Attention, "run", run),
        wrap(ScriptedModel, "compute_logits", compute_logits),
    ):
        yield


def run_failing(simulation: Simulation, *names: str) -> Simulation:
    """Raises `Fault` unless just these jobs end with an error, and no NaN is left in the prefix cache."""
    with mock.patch.object(simulation, "_breach_of_policy", lambda client: None):
        simulation.run()
    if simulation.errors != set(names):
        raise Fault(f"the requests {sorted(simulation.errors)} failed, and {sorted(names)} had NaN logits")
    for block in simulation.scheduler.kv_cache_manager.block_pool.blocks:
        for group, layer in (each for stage in simulation.peer.layers for each in stage):
            is_cached = block.block_hash and int.from_bytes(block.block_hash[-4:], "big") == group
            if is_cached and np.isnan(layer.cache[block.block_id]).any():
                raise Fault("a block that holds a NaN stayed in the prefix cache")
    return simulation
