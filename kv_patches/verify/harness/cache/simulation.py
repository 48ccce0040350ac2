"""What the caches' simulations share: copies that take their time, and the check of each stored block.

Besides what `Simulation` asks, `run` raises `Fault` unless every block that the cache offers under a key
is that key's KV, and the connector keeps nothing for a request that is gone.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

from kv_patches.engine.children import leaf_connectors
from kv_patches.verify import Fault
from kv_patches.verify.harness import engine, peer
from kv_patches.verify.harness.jobs import Client, Job
from kv_patches.verify.harness.server import answers
from kv_patches.verify.harness.simulation import PATIENCE, Scenario, Simulation

GARBAGE = -1


@dataclass(frozen=True)
class CacheOptions:
    blocks: int = 64
    """The cache's room, in blocks of the pool."""
    chunk: int = 1
    """The blocks under one key."""
    ticks: tuple[int, ...] = (1,)
    """Each copy takes one of these numbers of steps."""
    failing_loads: float = 0
    failing_saves: float = 0
    """The share of copies that fail."""
    policy: str = "recompute"
    role: str = "kv_both"
    beside_peer: bool = False
    """It is the second child of `MultiConnector`, after the scripted connector."""
    is_reset_too: bool = False
    """Each reset of the prefix cache also empties this one."""
    extra: tuple[tuple[str, object], ...] = ()
    """More of its `kv_connector_extra_config`."""


class StoredBlock(NamedTuple):
    tokens: Sequence[int]
    """The key: the tokens up to the end of the block."""
    value: Any
    """One layer's block, as `Layer.cache` has it."""


@dataclass
class BlockCopy:
    """It stands for a CUDA event or a future too."""

    move: Callable[[bool], object]
    """Moves the bytes, given whether it succeeds."""
    due: int
    succeeds: bool
    stream: "CopyStream"
    done: bool = False

    def query(self) -> bool:
        return self.done

    def synchronize(self) -> None:
        while not self.done:
            self.stream.run_next()


class CopyStream:
    """Runs copies in order. Each moves its bytes at the last moment, when that can do the most harm."""

    def __init__(self, simulation: "CacheSimulation", failing: float) -> None:
        self.queue: deque[BlockCopy] = deque()
        self._simulation, self._failing = simulation, failing
        simulation.streams.append(self)

    def launch(self, move: Callable[[bool], object]) -> BlockCopy:
        simulation = self._simulation
        due = simulation.peer.tick + simulation.luck.choice(simulation.options.ticks)
        self.queue.append(BlockCopy(move, due, simulation.luck.random() >= self._failing, self))
        return self.queue[-1]

    def run_next(self) -> None:
        copy = self.queue.popleft()
        copy.move(copy.succeeds)
        copy.done = True
        self._simulation.failed_copies += not copy.succeeds

    def run_due(self) -> None:
        while self.queue and self.queue[0].due <= self._simulation.peer.tick:
            self.run_next()


class CacheSimulation(Simulation):
    """A subclass gives `connector`, `new_blocks` and `leak`, and connects its copies to `CopyStream`s."""

    def __init__(self, scenario: Scenario, options: CacheOptions) -> None:
        self.options, self.luck = options, Random(scenario.seed)
        self.streams: list[CopyStream] = []
        self.failed_copies = self.loaded_blocks = self.checked_blocks = 0
        self._prefixes: dict[bytes, list[int]] = {}
        transfer = own = {**self.connector(scenario.setup), "kv_role": options.role}
        if options.beside_peer:
            children = {"connectors": [peer.transfer(), own]}
            transfer = {**peer.transfer(children=2), "kv_connector_extra_config": children}
        setup = replace(scenario.setup, transfer={**transfer, "kv_load_failure_policy": options.policy})
        super().__init__(replace(scenario, setup=setup))
        self.cache: Any = leaf_connectors(self.scheduler.connector)[-1]
        """The connector's half in the scheduler."""
        self.workers: list[tuple[Any, list[tuple[int, Any]]]] = [
            (leaf_connectors(rank.connector)[-1], rank.layers_by_group())
            for rank in self.server.executor.stages
        ]
        """Each PP stage's half, and its layers with their cache groups."""

    def connector(self, setup: engine.Setup) -> dict[str, Any]:
        """The arguments of `KVTransferConfig`."""
        raise NotImplementedError

    def new_blocks(self) -> Iterable[StoredBlock]:
        """What the cache has come to offer since the last call."""
        raise NotImplementedError

    def leak(self) -> str | None:
        """What the connector still keeps when everything has ended."""
        raise NotImplementedError

    def prefix(self, block_hash: bytes) -> list[int]:
        """The tokens that a block's hash stands for, from the answers that the jobs get alone."""
        if block_hash not in self._prefixes:
            raise Fault("the cache stored a block under the key of tokens that no request has")
        return self._prefixes[block_hash]

    def run(self) -> "CacheSimulation":
        super().run()
        if leak := self.leak():
            raise Fault(f"with every request answered, the cache still keeps {leak}")
        return self

    def _send(self, client: Client) -> Any:
        size = self.setup.block_size
        for tokens in _contexts(client.job):
            for index, each in enumerate(engine.make_request(self.setup, "", tokens, 1).block_hashes):
                self._prefixes[each] = tokens[: (index + 1) * size]
        return super()._send(client)

    def step(self) -> None:
        super().step()
        for tokens, value in self.new_blocks():
            chain, end = answers.states(tokens), len(tokens)
            right = [chain[at : at + 2] for at in range(end - self.setup.block_size, end)]
            is_state = value.ndim == 1
            if (value[0] != chain[end]) if is_state else (value.reshape(-1, 2).tolist() != right):
                raise Fault("the cache stored a block that is not the KV of its key")
            self.checked_blocks += 1

    def _reset(self) -> None:
        super()._reset()
        if self.options.is_reset_too:
            with contextlib.suppress(NotImplementedError):  # Its caller gets that, and the engine runs on.
                self.server.core.reset_prefix_cache(reset_connector=True)

    def _run_step(self, run: Callable[[], Any], batch: Any) -> Any:
        def with_copies() -> Any:
            for stream in self.streams:
                stream.run_due()
            return run()

        return super()._run_step(with_copies, batch)

    def _drain(self) -> None:
        """Some connectors start or report a save only with a later request's steps."""
        deadline = self.tick + PATIENCE
        super()._drain()
        while (self.leak() or any(stream.queue for stream in self.streams)) and self.tick < deadline:
            clients, self.clients = self.clients, [Client(Job(f"idle{self.tick}", (1,), 1))]
            self._until(lambda: self.clients[0].done)
            self.clients = clients
            super()._drain()

    def _breach_of_policy(self, client: Client) -> str | None:
        if self.failed_copies and not self.scheduler.recompute_kv_load_failures:
            return None
        return super()._breach_of_policy(client)


def run_cases(
    kind: type[CacheSimulation], cases: dict[str, tuple[Scenario, CacheOptions]]
) -> list[CacheSimulation]:
    """`cases` are by their cause, in words that can follow "after"."""
    runs = []
    for cause, case in cases.items():
        try:
            runs.append(kind(*case).run())
        except Fault as fault:
            raise Fault(f"after {cause}, {fault}") from fault
    return runs


def _contexts(job: Job) -> Iterator[list[int]]:
    """For each turn, its context with its answer."""
    context: list[int] = []
    for chunk in job.inputs:
        answer = answers.answer([*context, *chunk], job.max_tokens or 1, job.stops)
        yield [*context, *chunk, *answer]
        context += [*chunk, *answer[:-1]]
