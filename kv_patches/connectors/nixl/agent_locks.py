"""Keeps the threads that the patches add apart in NIXL's agent, which has no lock before vLLM 0.35.

A stock worker calls the agent from two threads: the one that steps, and one that shakes hands. A step does
not wait for a handshake, which can take seconds. So:

1. However many handshakes wait for their servers, only one at a time adds an agent.
2. A call that stock does not make is made only while no other thread is in the agent. It never waits for a
   handshake, and is put off instead.
"""

import contextlib
import threading
from collections.abc import Iterator

from kv_patches.connectors.nixl.protocols import NixlWorker
from kv_patches.runtime import Inner


class AgentLocks:
    def __init__(self, worker: NixlWorker) -> None:
        self.adding = threading.RLock()
        """A handshake holds it while it adds an agent."""
        self.calling = threading.RLock()
        """Any other thread holds it while it may call the agent."""

    def add(self, inner: Inner[object]) -> object:
        with self.adding:
            return inner()

    def call(self, inner: Inner[object], *args: object, **kwargs: object) -> object:
        with self.calling:
            return inner(*args, **kwargs)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Tries to get the agent for this thread alone, and yields whether it has."""
        with self.calling:
            is_alone = self.adding.acquire(blocking=False)
            try:
                yield is_alone
            finally:
                if is_alone:
                    self.adding.release()
