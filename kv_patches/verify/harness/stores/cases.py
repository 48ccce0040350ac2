"""One small schedule for each fault of the stores. Each takes a store's simulation, and raises `Fault`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from kv_patches.verify import Fault
from kv_patches.verify.harness.cache.simulation import CacheOptions
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.peer import Load, Transfers
from kv_patches.verify.harness.simulation import Scenario
from kv_patches.verify.harness.stores.simulation import StoreSimulation

Store = type[StoreSimulation]
TEXT = tuple(range(10, 50))
IN_ORDER = Setup(async_scheduling=False)
ASYNC_LOADS = (("load_async", True),)
FIRST = Job("first", TEXT[:9], 1)
"""It leaves two blocks in the store."""
_FROZEN_SECONDS = 5


@contextlib.contextmanager
def after(cause: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise Fault(f"after {cause}, {fault}") from fault


def prepare(store: Store, setup: Setup, *jobs: Job, resets: tuple[int, ...] = (), **options: Any) -> Any:
    simulation = store(Scenario(setup, jobs, resets), CacheOptions(**options))
    simulation.must_forget = False
    return simulation


def reset_while_running(store: Store) -> None:
    with after("a cache reset"):
        prepare(store, IN_ORDER, Job("a", TEXT[:3], 8), resets=(3,)).run()


def prompt_logprobs_of_a_stored_prompt(store: Store) -> None:
    with after("a hit in the store"):
        prepare(store, IN_ORDER, FIRST, Job("b", TEXT[:13], 1, arrives=8, prompt_logprobs=True)).run()


def preemption_during_a_save(store: Store) -> None:
    jobs = Job("a", TEXT[20:23], 12), Job("b", TEXT[:8], 4)
    simulation = prepare(store, Setup(pool=4, async_scheduling=False), *jobs, ticks=(9,))
    simulation.store.has_slow_lookups = False
    with after("a preemption during a save"):
        simulation.run()
    if not simulation.preemptions:
        raise RuntimeError("the request that is being saved was not preempted")


def abort_during_a_load(store: Store) -> None:
    leaves = Job("b", TEXT[:13], 1, arrives=12, aborts=13)
    with after("a client left during its load"):
        done = prepare(store, IN_ORDER, FIRST, leaves, ticks=(3,), extra=ASYNC_LOADS).run()
    if not done.loaded_blocks:
        raise RuntimeError("nothing was loaded")


def failed_load(store: Store, setup: Setup = IN_ORDER, **options: Any) -> Any:
    with after("a load from the store failed"):
        done = prepare(
            store, setup, FIRST, Job("b", TEXT[:21], 2, arrives=8), failing_loads=1, **options
        ).run()
    if not done.failed_copies:
        raise RuntimeError("no load failed")
    return done


def failed_load_of_another_connector(store: Store) -> None:
    job = Job("a", TEXT[:13], 2, Transfers(Load(8, sync=True, fails_on=(0,))))
    with after("a synchronous load of another connector failed"):
        prepare(store, IN_ORDER, job, beside_peer=True, ticks=(0,)).run()


def frozen_store(store: Store) -> None:
    with prepare(store, IN_ORDER, FIRST, extra=(("lookup_timeout_s", 0.05),)) as simulation:
        simulation.store.thawed.clear()
        thaw = threading.Timer(_FROZEN_SECONDS, simulation.store.thawed.set)
        thaw.start()
        simulation.step()
        thaw.cancel()
        if simulation.store.thawed.is_set():
            raise Fault(f"while the store was frozen, the engine planned no step for {_FROZEN_SECONDS} s")
        simulation.store.thawed.set()
        simulation.run()
