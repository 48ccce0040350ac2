"""Keeps the threads that the patches add apart in NIXL's agent, which has no lock before vLLM 0.35.

A stock worker calls the agent from two threads: the one that steps, and one that shakes hands. A step does
not wait for a handshake, which can take seconds. So:

1. However many handshakes wait for their servers, only one at a time adds an agent.
2. A call that stock does not make is made only while no other thread is in the agent. It never waits for a
   handshake, and is put off instead.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from kv_patches.connectors.nixl.protocols import NixlAgent, NixlWorker
from kv_patches.runtime import wrap

_OTHER_CALLS = (
    "get_new_notifs",
    "send_notif",
    "get_xfer_telemetry",
    "remove_remote_agent",
    "register_memory",
    "deregister_memory",
)
"""What the stepping thread calls, apart from the methods that `reads` wraps and locks."""


class AgentLocks:
    def __init__(self, worker: NixlWorker) -> None:
        self.adding = threading.RLock()
        """A handshake holds it while it adds an agent."""
        self.calling = threading.RLock()
        """Any other thread holds it for each call."""
        wrap(worker, "add_remote_agent", self._add)

    def guard(self, agent: NixlAgent) -> None:
        for name in _OTHER_CALLS:
            wrap(agent, name, self._call)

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

    def _add(self, inner: Callable[[], object]) -> object:
        with self.adding:
            return inner()

    def _call(self, inner: Callable[..., object], *args: object, **kwargs: object) -> object:
        with self.calling:
            return inner(*args, **kwargs)
