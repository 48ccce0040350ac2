from collections import deque
from typing import Any

from kv_patches.runtime import Inner, wrap
from kv_patches.verify.harness import peer
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import job
from kv_patches.verify.harness.simulation import Simulation, prepare, simulate


def with_slow_saves(run: Simulation, steps: int = 4) -> Simulation:
    """As a store does, the connector keeps a reference on a step's blocks until it has saved them."""
    scheduler, saving = run.scheduler, deque[list[Any]]([[]] * steps)
    manager, pool = scheduler.kv_cache_manager, scheduler.kv_cache_manager.block_pool

    def save(build: Inner[object], scheduler_output: Any) -> object:
        tables = (manager.get_blocks(name).blocks for name in scheduler_output.num_scheduled_tokens)
        saving.append(
            [block for groups in tables for table in groups for block in table if not block.is_null]
        )
        pool.touch(saving[-1])
        type(pool).free_blocks(pool, saving.popleft())
        return build(scheduler_output)

    wrap(scheduler.connector, "build_connector_meta", save)
    wrap(scheduler, "has_requests", lambda has_requests: has_requests() or any(saving))
    return run


def reproduce() -> str:
    transfer = peer.transfer("kv_both")
    simulate(Setup(pool=2, transfer=transfer), job("a", 4, 3), job("b", 4, 3))
    run = prepare(
        Setup(pool=4, long_prefill_threshold=4, transfer=transfer), job("a", 12, 1), job("b", 12, 1)
    )
    # On earlier releases this patch's rule comes with scheduler.kv-delivery.
    if hasattr(run.scheduler, "requires_kv_delivery"):
        with_slow_saves(run).run()
    return "two requests that cannot run together on a kv_both server finished one after the other"
