"""The one way to keep a step off the blocks that a save from a running or preempted request still reads.

The scheduler waits only for the saves of finished requests. Any other block can go back to the pool under
its save: at a preemption, at a cache reset, or when it leaves a window. So each step names the blocks that
the pool has given out, and before the step writes to any block, each worker applies them to its `SaveHolds`.

A connector's adapter has `allocation_rows` and `worker_rows`. The blocks travel as a list on the step's
metadata, which a worker without the package ignores.
"""

from collections.abc import Callable, Sequence
from typing import Any

from kv_patches.engine import traits
from kv_patches.engine.added_fields import ALLOCATED_BLOCKS
from kv_patches.engine.addresses import MANAGER, POOL
from kv_patches.engine.children import CHILDREN_SEAMS
from kv_patches.engine.protocols import Block, BlockPool, Scheduler, SchedulerOutput
from kv_patches.engine.targets import SCHEDULER
from kv_patches.ranks.adapter import preemption_order_rows
from kv_patches.ranks.releases import TAKES_METADATA
from kv_patches.ranks.save_holds import SaveHolds
from kv_patches.runtime import Inner, Intervention, Patch, Row, Sign, Target, logger, state_of
from kv_patches.runtime.signs import ALWAYS
from kv_patches.transfer import targets

WAITS = Intervention("save_waits", "Steps that waited for a save to a cache, which was reading their blocks")
SKIPPED = Intervention("skipped_saves", "Saves to a cache that left out blocks which did not hold their KV")
_WARN_EVERY = 10.0


class Allocations:
    """The blocks that the pool has given out since the last step was planned, for one connector."""

    def __init__(self) -> None:
        self.blocks: list[int] = []

    def take(self) -> list[int]:
        blocks, self.blocks = self.blocks, []
        return blocks

    def send(self, build: Inner[object], scheduler_output: SchedulerOutput) -> object:
        metadata = build(scheduler_output)
        setattr(metadata, ALLOCATED_BLOCKS, self.take())
        return metadata


def before_writes(holds: SaveHolds, metadata: object) -> None:
    """Waits for the saves that read this step's blocks. It may run again until the step's saves are queued.

    A scheduler without the package names no blocks. Then the step waits for the saves that are cancelled.
    """
    if not holds.saves:
        return
    blocks: list[int] | None = vars(metadata).get(ALLOCATED_BLOCKS)
    holds.give_out(blocks or ())
    if not holds.wait(blocks, seconds=0):
        WAITS.record("a step waits for a save that reads its blocks")
        while not holds.wait(blocks, _WARN_EVERY):
            logger.warning("kv-patches: a step still waits for a save to the KV cache store to end")


class _PoolListeners(list[Allocations]):
    def note(self, give_out: Inner[list[Block]], num_blocks: int) -> list[Block]:
        blocks = give_out(num_blocks)
        for listener in self:
            listener.blocks += [block.block_id for block in blocks]
        return blocks


def pool_row(
    connector: Target,
    rule: Callable[[Any, Any], Allocations | None],
    *patches: Patch | str,
    when: Sign = ALWAYS,
) -> Row:
    """Tells each `state_of(connector, rule, scheduler)` of the blocks that the pool gives out."""

    def listeners(pool: BlockPool, scheduler: Scheduler) -> _PoolListeners | None:
        states = (
            state_of(each, rule, scheduler) for each in targets.instances_in(scheduler.connector, connector)
        )
        return _PoolListeners(filter(None, states)) or None

    inside = SCHEDULER, lambda scheduler: [scheduler.kv_cache_manager.block_pool]
    uses = (f"{MANAGER}.block_pool", *CHILDREN_SEAMS)
    pool = Target(POOL, connector.when & when, inside=inside)
    return pool.each("get_new_blocks(num_blocks)", _PoolListeners.note, *patches, rule=listeners, uses=uses)


def allocations_of(connector: object, scheduler: Scheduler) -> Allocations:
    return Allocations()


def allocation_rows(
    connector: Target,
    *patches: Patch | str,
    rule: Callable[[Any, Any], Allocations | None] = allocations_of,
    when: Sign = ALWAYS,
) -> tuple[Row, ...]:
    """Makes each step's metadata for such a connector name the blocks that the pool has given out."""
    seam = "build_connector_meta(scheduler_output)"
    return (
        targets.in_scheduler(connector).each(seam, Allocations.send, *patches, rule=rule, when=when),
        pool_row(connector, rule, *patches, when=when),
    )


def sessions_row(connector: Target, *patches: Patch | str, when: Sign = ALWAYS) -> Row:
    """Lets `scheduler.queued-session` act, as `connector` will not save from blocks that were given up."""
    return SCHEDULER.imported(
        lambda _: traits.FORGETTING_CONNECTORS.add(connector.address), *patches, when=connector.when & when
    )


def worker_rows(
    connector: Target,
    holds_of: Callable[[Any], SaveHolds | None],
    *patches: Patch | str,
    uses: Sequence[str] = (),
    when: Sign = ALWAYS,
) -> tuple[Row, ...]:
    """Rows that call `before_writes` ahead of each step, with the `SaveHolds` of a worker's connector."""

    def hold(call: Callable[..., None], leaf: object, *args: object, **kwargs: object) -> None:
        call(*args, **kwargs)
        if holds := holds_of(leaf):
            before_writes(holds, metadata=(*args, *kwargs.values())[0])

    early = TAKES_METADATA
    return (
        connector.each(
            "handle_preemptions(kv_connector_metadata)", hold, *patches, uses=uses, when=when & early
        ),
        connector.each(
            "bind_connector_metadata(connector_metadata)", hold, *patches, uses=uses, when=when & ~early
        ),
        *preemption_order_rows(*patches),
    )
