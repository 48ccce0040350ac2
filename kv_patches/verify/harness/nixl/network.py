"""What lies between the servers: their clocks, when a read lands, and who answers on the side channel.

As with UCX over TCP, a read lands only while both hosts run, and it still lands after its handle has
been released. It may also land after NIXL has reported an error for it, but before any read that was posted
later on the same connection. Once a connection has broken, NIXL does not know the peer until it is added
again.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import zmq

from kv_patches.verify.harness.host import free_port
from kv_patches.verify.harness.nixl import library

_REAL_PATIENCE_S = 30


class Power(Enum):
    ON = auto()
    FROZEN = auto()
    OFF = auto()


class Host:
    """One start of one server."""

    def __init__(self, port: int | None = None, clock: float = 0, ranks_clock: float = 0) -> None:
        self.port, self.power = port or free_port(), Power.ON
        self.clock = clock
        """How far it is ahead of the network's."""
        self.ranks_clock = ranks_clock
        """How far its workers' clock is ahead of its scheduler's, as on another node."""
        self.has_sidecar = False
        """A sidecar keeps the connections of a dead server open, and accepts new ones."""

    @property
    def refuses(self) -> bool:
        return self.power is Power.OFF and not self.has_sidecar


@dataclass(eq=False)
class PostedRead:
    reader: "Link"
    source: "Link"
    handle: object
    notification: bytes
    remote_indices: list[int]
    state: str = "PROC"
    releasable: bool = True
    releases: int = 0
    error: str | None = None
    """NIXL reports it in place of the state, and the read goes on."""


@dataclass(eq=False)
class Timer:
    """Stands in for `threading.Timer`. The fleet calls `function` between two steps of its server."""

    network: "Network"
    interval: float
    function: Callable[[], None]
    daemon: bool = False

    def start(self) -> None:
        self.due, self.host = self.network.now + self.interval, self.network.running
        self.network.timers.append(self)


class Network:
    def __init__(self, real_library: bool) -> None:
        self.now = 10_000.0
        self.hosts: dict[int, Host] = {}
        self.links: dict[bytes, Link] = {}
        self.reads: list[PostedRead] = []
        """Those that have not landed."""
        self.lands: Callable[[PostedRead], bool] = lambda read: True
        self.fails_when_posted: Callable[[PostedRead], bool] = lambda read: False
        """Such a read is posted, and the call raises all the same."""
        self.delayed: list[Callable[[], None]] | None = None
        """The notifications that wait for a stalled path."""
        self.times_forgotten = 0
        self.timers: list[Timer] = []
        self.running: Host | None = None
        self.lead = 0.0
        """How far the clock of the code that now runs is ahead of `now`."""
        self.listeners: dict[threading.Thread, Host] = {}
        self.make_agent: Callable[[str], Any] = library.real_agent if real_library else library.CopyingAgent

    def perf_counter(self) -> float:
        """With `monotonic` and `time`, this object stands in for the module `time`."""
        listening = self.listeners.get(threading.current_thread())
        return self.now + (listening.clock if listening else self.lead)

    monotonic = time = perf_counter

    def sleep(self, seconds: float) -> None:
        """Only the test moves the clock."""

    def deliver(self) -> None:
        blocked: set[tuple[Link, Link]] = set()
        for read in [read for read in self.reads if read.state == "PROC"]:
            path = reader, source = read.reader, read.source
            if source.host.refuses:
                reader.lose(source)
            elif (
                reader.host.power is source.host.power is Power.ON
                and path not in blocked
                and self.lands(read)
            ):
                reader.land(read)
            elif read.error:
                blocked.add(path)
        self.reads = [read for read in self.reads if read.state == "PROC"]

    @contextlib.contextmanager
    def congested(self) -> Iterator[None]:
        """No read lands, and all else goes on."""
        lands, self.lands = self.lands, lambda read: False
        yield
        self.lands = lands

    @contextlib.contextmanager
    def stalled(self) -> Iterator[None]:
        """NIXL's connections carry nothing, not even a heartbeat. The side channel works."""
        delayed: list[Callable[[], None]] = []
        self.delayed = delayed
        with self.congested():
            yield
        self.delayed = None
        for notify in delayed:
            notify()

    def forget(self) -> None:
        """As a NAT or a firewall does: every open side-channel connection drops what it is sent."""
        self.times_forgotten += 1

    def cut(self, host: Host) -> None:
        """Breaks NIXL's connections to a host that goes on running."""
        for link in self.links.values():
            for peer in [peer for peer in link.peers.values() if peer.host is host]:
                link.lose(peer)


class _ListHandle(NamedTuple):
    peer: bytes | str
    serial: int


class Link:
    """One rank's NIXL agent, with the network in front of it."""

    def __init__(self, network: Network, host: Host, name: str, config: object = None) -> None:
        self.host, self.name, self.agent = host, name.encode(), network.make_agent(name)
        self.peers: dict[bytes, Link] = {}
        self.descriptors: dict[_ListHandle, object] = {}
        self._network, self._serial = network, 0
        self._lost: set[bytes] = set()
        self._inbox: dict[str, list[bytes]] = {}
        network.links[self.name] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    def add_remote_agent(self, metadata: bytes) -> bytes:
        name = self.agent.add_remote_agent(metadata)
        self.peers[name] = self._network.links[name]
        self._lost.discard(name)
        return name

    def remove_remote_agent(self, agent: bytes) -> None:
        del self.peers[agent]
        self.agent.remove_remote_agent(agent)

    def check_remote_metadata(self, agent: bytes) -> bool:
        return agent in self.peers and agent not in self._lost

    def prep_xfer_dlist(self, agent_name: bytes | str, *args: object, **kwargs: object) -> _ListHandle:
        self._serial += 1
        handle = _ListHandle(agent_name, self._serial)
        self.descriptors[handle] = self.agent.prep_xfer_dlist(agent_name, *args, **kwargs)
        return handle

    def release_dlist_handle(self, handle: _ListHandle) -> None:
        self.agent.release_dlist_handle(self.descriptors.pop(handle))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: _ListHandle,
        local_indices: Any,
        remote_xfer_side: _ListHandle,
        remote_indices: Any,
        notif_msg: bytes = b"",
    ) -> PostedRead:
        source = self._reach(remote_xfer_side.peer)
        local, remote = self.descriptors[local_xfer_side], self.descriptors[remote_xfer_side]
        handle = self.agent.make_prepped_xfer(operation, local, local_indices, remote, remote_indices)
        return PostedRead(self, source, handle, notif_msg, list(remote_indices))

    def transfer(self, handle: PostedRead) -> str:
        self._network.reads.append(handle)
        if self._network.fails_when_posted(handle):
            handle.error = "NIXL_ERR_BACKEND"
            raise RuntimeError(handle.error)
        return handle.state

    def land(self, read: PostedRead) -> None:
        self.agent.transfer(read.handle)
        deadline = time.monotonic() + _REAL_PATIENCE_S
        while (state := self.agent.check_xfer_state(read.handle)) == "PROC" and time.monotonic() < deadline:
            read.source.agent.get_new_notifs()  # Over TCP, the source has to serve the read.
        read.state = state

    def lose(self, peer: "Link") -> None:
        self._lost.add(peer.name)
        for read in self._network.reads:
            if read.reader is self and read.source is peer:
                read.state = "NIXL_ERR_REMOTE_DISCONNECT"

    def check_xfer_state(self, handle: PostedRead) -> str:
        if handle.error or handle.state.startswith("NIXL_ERR"):
            raise RuntimeError(handle.error or handle.state)
        if handle.state == "PROC" and handle.source.name not in self.peers:
            raise RuntimeError("NIXL_ERR_NOT_FOUND")
        if handle.state == "DONE" and handle.notification:
            self._notify(handle.source, handle.notification)
            handle.notification = b""
        return handle.state

    def get_xfer_telemetry(self, handle: PostedRead) -> object:
        return self.agent.get_xfer_telemetry(handle.handle)

    def release_xfer_handle(self, handle: PostedRead) -> None:
        if not handle.releasable:
            raise RuntimeError("NIXL_ERR_REPOST_ACTIVE")
        handle.releases += 1
        if handle.state != "PROC":
            self.agent.release_xfer_handle(handle.handle)

    def send_notif(self, remote_agent_name: bytes, notif_msg: bytes) -> None:
        self._notify(self._reach(remote_agent_name), notif_msg)

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        notifications, self._inbox = self._inbox, {}
        return notifications

    def _notify(self, peer: "Link", message: bytes) -> None:
        if self._network.delayed is None:
            peer._inbox.setdefault(self.name.decode(), []).append(message)
        else:
            self._network.delayed.append(lambda: self._notify(peer, message))

    def _reach(self, name: Any) -> "Link":
        if name not in self.peers or name in self._lost:
            raise RuntimeError("NIXL_ERR_NOT_FOUND")
        if self.peers[name].host.refuses:
            self.lose(self.peers[name])
            raise RuntimeError("NIXL_ERR_REMOTE_DISCONNECT")
        return self.peers[name]


class SideChannelSocket(zmq.Socket):
    """A real socket. A host that runs has answered by the next read, and no read waits for any other."""

    network: Network
    _port: int = 0
    _listening: Host | None = None
    _asked: Host | None = None
    _unanswered: int = 0
    _times_forgotten: int = 0

    def bind(self, address: str) -> Any:
        self._listening = self.network.hosts[int(address.rpartition(":")[2])]
        self.network.listeners[threading.current_thread()] = self._listening
        return super().bind(address)

    def connect(self, address: str) -> Any:
        self._times_forgotten = self.network.times_forgotten
        with contextlib.suppress(ValueError):
            self._port = int(address.rpartition(":")[2])
        # Whatever host a test's hand-off names, nothing leaves loopback or goes to a port of another's.
        return super().connect(f"tcp://127.0.0.1:{self._port}") if self._port in self.network.hosts else None

    def send(self, data: Any, flags: int = 0, *args: Any, **kwargs: Any) -> Any:
        if self._listening:
            return super().send(data, flags, *args, **kwargs)
        host = self.network.hosts.get(self._port)
        if host is None or host.power is Power.OFF or self._times_forgotten < self.network.times_forgotten:
            return None
        if not flags & zmq.SNDMORE:
            self._unanswered = self._unanswered + 1 if host is self._asked else 1
            self._asked = host
        return super().send(data, flags, *args, **kwargs)

    def recv(self, flags: int = 0, *args: Any, **kwargs: Any) -> Any:
        if not self.rcvmore:
            self._await_message()
        return super().recv(flags, *args, **kwargs)

    def _await_message(self) -> None:
        if self._listening:
            has_message = self.poll(5)
            if self._listening.power is not Power.ON:
                time.sleep(0.005)
                raise zmq.Again
        else:
            is_due = self._unanswered and self._asked and self._asked.power is Power.ON
            has_message = self.poll(_REAL_PATIENCE_S * 1000 // 6 if is_due else 0)
            self._unanswered = (
                max(0, self._unanswered - 1) if has_message else 0 if is_due else self._unanswered
            )
        if not has_message:
            raise zmq.Again
