"""The rules of `worker.failed-loads` for `LMCacheConnectorV1`, whose loads and saves run within one step.

A step runs on a load that has failed, and would then store what it has computed from that.

1. A worker whose load has failed saves nothing in that step. The blocks are a later cache miss.
2. A worker does not see another rank's or connector's failure, nor its own with `use_layerwise` before the
   last layer. There the saves of a step with a load wait for the scheduler, as `stores.late_puts` says.
   What a decode server waits for is not held back, and blending is left as it is.
3. With `use_layerwise` the package reports no failure, so the mask of the tokens that it has loaded is read.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from kv_patches.connectors.lmcache import releases
from kv_patches.engine.protocols import Scheduler
from kv_patches.runtime import Inner, logger, wrap
from kv_patches.transfer import saves
from kv_patches.transfer.stores import late_puts
from kv_patches.transfer.stores.protocols import Tables


def verdicts(connector: Any, scheduler: Scheduler) -> late_puts.Verdicts | None:
    def saved_tables(job: Any) -> Tables:
        is_saved = job.save_spec and job.save_spec.skip_leading_tokens < len(job.token_ids)
        return scheduler.kv_cache_manager.get_block_ids(job.req_id) if is_saved else ()

    config = connector._vllm_config
    if config.kv_transfer_config.kv_role == "kv_producer" or releases.blends(connector):
        return None
    is_alone = config.parallel_config.world_size == 1 and scheduler.connector is connector
    sees_failures = is_alone and not releases.moves_layers(connector)
    return None if sees_failures else late_puts.StepVerdicts(scheduler, saved_tables)


def _holding(connector: Any, name: str, wrapper: Inner[object]) -> AbstractContextManager[object]:
    """Wraps a method of the worker's cache, if the step's saves are in doubt."""
    puts, cache = late_puts.puts_of(connector._connector_metadata), releases.cache_of(connector)
    return wrap(cache, name, functools.partial(wrapper, puts)) if puts and cache else nullcontext()


def _store_later(puts: Any, store: Inner[object], *args: object, **kwargs: object) -> object:
    call = functools.partial(store, *args, **kwargs)
    return call() if kwargs.get("transfer_spec") else puts.put(call, 0)


def _store_layers_later(puts: Any, store: Inner[Any], *args: object, **kwargs: object) -> Iterator[None]:
    # The package lets only a step's first save wait for the copies, since it runs them all side by side.
    puts.put(lambda: deque(store(*args, **kwargs | {"sync": True}), maxlen=0), 0)
    return itertools.repeat(None)


def save(inner: Inner[None], connector: Any) -> None:
    if releases.has_failed_load(connector):
        saves.SKIPPED.record("a step has computed from a load that failed")
        for job in connector._get_connector_metadata().requests:
            if job.save_spec:  # A `kv_producer` ignores its `can_save`.
                job.save_spec.skip_leading_tokens = len(job.token_ids)
    with _holding(connector, "store", _store_later):
        inner()


def save_layer(inner: Inner[None], connector: Any) -> None:
    with _holding(connector, "store_layer", _store_layers_later):
        inner()


def check_layers(start: Inner[None], connector: Any) -> None:
    cache = releases.cache_of(connector)
    with wrap(cache, "retrieve_layer", functools.partial(_retrieve, connector)) if cache else nullcontext():
        start()


def _retrieve(connector: Any, retrieve: Inner[Any], tokens: Any, mask: Any, **options: Any) -> Iterator[Any]:
    """The package yields once for each layer and then gives its mask. With no chunk left, it ends early."""
    cached, size = options.get("vllm_cached_tokens", 0), connector._vllm_config.cache_config.block_size

    def check(loaded: Any) -> Any:
        missing = options["slot_mapping"][cached:].cpu()[(mask & ~loaded)[cached:]]
        connector._lmcache_engine._invalid_block_ids.update((missing // size).tolist())
        return loaded

    try:
        for each in retrieve(tokens, mask, **options):
            yield check(each) if isinstance(each, type(mask)) and each.shape == mask.shape else each
    except UnboundLocalError:
        logger.warning("kv-patches: LMCache no longer has the first chunk of a hit")
    yield from itertools.repeat(check(mask.new_zeros(mask.shape)))
