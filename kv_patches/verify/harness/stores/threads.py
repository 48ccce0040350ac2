"""Runs a connector's real transfer thread in turns with the engine, so that a seed gives one schedule."""

import threading
from collections.abc import Callable
from typing import Any

from kv_patches.runtime import state_of, wrap
from kv_patches.verify import Fault


class ThreadTurns:
    """The thread runs only inside `run`, until it has no job or `pause`s."""

    def __init__(self, thread: Any) -> None:
        self.is_hurried = False
        """The engine waits for the thread, so nothing that it does may take another step."""
        self._thread, self._jobs = thread, thread.request_queue
        self._its_turn, self._engines_turn = threading.Semaphore(0), threading.Semaphore(0)
        self._is_over = False

    def start(self, start: Callable[[], None]) -> None:
        wrap(self._thread, "run", self._live)
        wrap(self._jobs, "get", self._next_job)
        wrap(self._jobs, "join", self._join)
        start()
        self._engines_turn.acquire()

    @property
    def has_work(self) -> bool:
        return bool(self._jobs.unfinished_tasks) and not self._is_over

    def run(self, is_hurried: bool = False) -> None:
        if not self._is_over:
            self.is_hurried = is_hurried
            self._its_turn.release()
            self._engines_turn.acquire()

    def pause(self) -> None:
        self._engines_turn.release()
        self._its_turn.acquire()
        if self._is_over:
            raise _Stopped

    def stop(self) -> None:
        self._is_over = True
        self._its_turn.release()
        self._thread.join()

    def _live(self, run: Callable[[], None]) -> None:
        try:
            run()
        except _Stopped:
            pass
        finally:
            self._is_over = True
            self._engines_turn.release()

    def _next_job(self, get: Callable[..., object], block: bool = True) -> object:
        while block and self._jobs.empty():
            self.pause()
        return get(block=False)

    def _join(self, join: Callable[[], None]) -> None:
        self.run(is_hurried=True)
        if self._jobs.unfinished_tasks:
            raise Fault("the engine hung: a step waits for a save that has been lost")


class _Stopped(BaseException):
    """It passes the connector's own handlers."""


def is_transfer_thread() -> bool:
    return hasattr(threading.current_thread(), "request_queue")


def pause_until(is_due: Callable[[], bool]) -> None:
    """On a transfer thread, it lets the engine go on meanwhile. On any other, it returns at once."""
    if is_transfer_thread():
        turns = state_of(threading.current_thread(), ThreadTurns)
        while not (is_due() or turns.is_hurried):
            turns.pause()
