"""Connectors in processes of their own. A nursery imports the engine once, and forks them."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

ANSWER_WITHIN_S = 120


def _nurse(orders, setting, log):
    os.setsid()
    os.environ["KV_PATCHES"] = setting
    if log:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    from kv_patches.verify.harness import host

    host.prepare()
    from tests.e2e.omni_connectors.node import Node

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(EOFError):
        while pipe := orders.recv():
            if os.fork() == 0:
                try:
                    pipe.send(os.getpid())
                    _serve(Node(), pipe)
                finally:
                    os._exit(0)
            pipe.close()


def _serve(node, pipe):
    while True:
        method, args, kwargs = pipe.recv()
        try:
            pipe.send((getattr(node, method)(*args, **kwargs), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class Peer:
    """Has the methods of `Node`."""

    def __init__(self, pipe):
        self._pipe = pipe
        self.pid = self._answer()

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.begin(method, *args, **kwargs)
            return self.finish()

        return call

    def begin(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))

    def finish(self):
        result, failure = self._answer()
        if failure:
            raise RuntimeError(f"in the peer:\n{failure}")
        return result

    def _answer(self):
        if not self._pipe.poll(ANSWER_WITHIN_S):
            raise TimeoutError("the peer did not answer")
        return self._pipe.recv()

    def signal(self, number):
        os.kill(self.pid, number)

    def freeze(self):
        """Returns once every thread has stopped."""
        self.signal(signal.SIGSTOP)
        assert settles(self.thread_states, {"T"}) == {"T"}

    def thread_states(self):
        """As the kernel spells them: R is running, and T is stopped."""
        threads = Path(f"/proc/{self.pid}/task").glob("*/stat")
        return {each.read_text().rpartition(") ")[2][0] for each in threads}

    def kill(self):
        """Returns once it is dead."""
        if not self._pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    self._pipe.recv()
            self._pipe.close()


class Nursery:
    def __init__(self, setting, log=None):
        """`setting` is the KV_PATCHES of its peers."""
        context = multiprocessing.get_context("spawn")
        self._orders, theirs = context.Pipe()
        self._process = context.Process(target=_nurse, args=(theirs, setting, log), daemon=True)
        self._process.start()
        theirs.close()
        self._peers = []

    def peer(self):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._orders.send(theirs)
        if ours not in wait([ours, self._process.sentinel], ANSWER_WITHIN_S):
            raise RuntimeError("the nursery started no peer; its own error is on stderr")
        self._peers.append(Peer(ours))
        return self._peers[-1]

    def kill_peers(self):
        while self._peers:
            self._peers.pop().kill()

    def close(self):
        self.kill_peers()
        self._process.kill()
        self._process.join()


def engine_peer(nursery, role):
    """With `address`, its partial metadata."""
    peer = nursery.peer()
    peer.address = peer.open_engine(role)
    return peer


def shm_peer(nursery):
    peer = nursery.peer()
    peer.open("SharedMemoryConnector", {})
    return peer


def settles(read, expected, seconds=15):
    """What `read` returns once that is as expected, or at the deadline."""
    deadline = time.monotonic() + seconds
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    return found
