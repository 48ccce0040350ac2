"""A server that runs the engine process's own busy loop, one round at a time, for pauses and for DP.

The sockets are left out. With DP this server is rank 0, and the other ranks and their coordinator are
scripted.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from vllm.config import ParallelConfig
from vllm.v1.engine import EngineCoreRequestType, core

from kv_patches.verify import Fault
from kv_patches.verify.harness import engine
from kv_patches.verify.harness.server.core import Server, unless_the_reset_is_refused
from kv_patches.verify.harness.server.device import do_nothing

_WAVE = 6
"""The ticks for which another DP rank is busy with a request."""


class Pause(NamedTuple):
    at: int
    mode: str = "keep"
    clear_cache: bool = True
    ticks: int = 2
    """From the answer to `/pause` until `/resume`."""


class _NoSockets:
    process_output_sockets = do_nothing
    coordinator: str | None = None
    rounds = 0

    @contextlib.contextmanager
    def _perform_handshakes(self, *args: object) -> Iterator[Any]:
        unused = dict.fromkeys(("inputs", "outputs", "coordinator_input", "frontend_stats_publish_address"))
        yield SimpleNamespace(coordinator_output=self.coordinator, **unused)

    def process_input_sockets(self, *args: Any) -> None:
        next(each for each in args if isinstance(each, threading.Event)).set()

    def _handle_shutdown(self) -> bool:
        self.rounds -= 1
        return self.rounds >= 0


class _Process(_NoSockets, core.EngineCoreProc):
    pass


class _DPRank(_NoSockets, core.DPEngineCoreProc):
    coordinator = "scripted"

    def __init__(self, config: Any, *args: Any) -> None:
        """It insists on an MoE model. The runners are built later, and get the dense one back."""
        self._dense = config.model_config
        config.model_config = SimpleNamespace(is_moe=True)
        super().__init__(config, *args)

    def _init_data_parallel(self, vllm_config: Any) -> None:
        vllm_config.model_config = self._dense
        self.dp_rank, self.dp_size, self.dp_group = 0, 2, None


class LoopServer(Server):
    def __init__(self, setup: engine.Setup, pauses: Iterable[Pause] = (), waves: Iterable[int] = ()) -> None:
        self._is_dp, self._pauses, self._waves = setup.dp, deque(pauses), set(waves)
        self._answer: Future[None] | None = None
        self._others_busy_for = self._resumes_in = 0
        super().__init__(setup)
        self.core.process_input_queue_block = False

    def _make_core(self, config: Any, executor: Any) -> Any:
        return (_DPRank if self._is_dp else _Process)(config, True, "", executor, True)

    @property
    def has_work(self) -> bool:
        """The loop answers a pause when it has become idle."""
        return bool(self.core.has_work() or self.core._idle_state_callbacks)

    def submit(self, request: Any, receiver: Any, parent: Any = None, index: int = 0) -> Any:
        request.current_wave = self.core.current_wave if self._is_dp else 0
        return super().submit(request, receiver, parent, index)

    def operate(self, tick: int) -> None:
        with self._other_ranks():
            if self.is_paused:
                self._resume_when_due()
            elif self._pauses and self._pauses[0].at <= tick:
                self._pause(self._pauses.popleft())
            if not self.is_paused:
                self._others_busy_for = max(0, self._others_busy_for - 1)
                if self._is_dp and tick in self._waves:
                    self._others_busy_for = _WAVE
                    start = self.core.current_wave, 1
                    self.core._handle_client_request(EngineCoreRequestType.START_DP_WAVE, start)
        self._deliver_queued()

    def _pause(self, pause: Pause) -> None:
        self.is_paused, self._resumes_in, self._answer = True, pause.ticks, None
        with unless_the_reset_is_refused():
            self._answer = self.core.pause_scheduler(pause.mode, pause.clear_cache)

    def _resume_when_due(self) -> None:
        if self._answer is not None:
            if not self._answer.done():
                return
            with unless_the_reset_is_refused():
                self._answer.result()
        self._resumes_in -= 1
        if self._resumes_in < 0:
            self.is_paused = False
            self.pauses_ended += 1
            self.core.resume_scheduler()

    def step(self) -> None:
        self.core.rounds, forwards = 1, self.executor.forwards
        with self._other_ranks(), contextlib.suppress(SystemExit):
            self.core.run_busy_loop()
        if self._is_dp and self.core.engines_running and self.executor.forwards != forwards + 1:
            count = self.executor.forwards - forwards
            raise Fault(f"the engine hung: its DP rank ran {count} forward passes while the others ran one")
        self._deliver_queued()

    def _deliver_queued(self) -> None:
        while not self.core.output_queue.empty():
            client, outputs = self.core.output_queue.get_nowait()
            if client >= 0:  # The others are for the coordinator.
                self._deliver(outputs)

    def _other_ranks(self) -> Any:
        """In place of the ranks' all-reduces. They pause when this one does."""

        def any_has_work(group: object, has_unfinished: bool) -> bool:
            return has_unfinished or (self._others_busy_for > 0 and not self.is_paused)

        def agree(group: object, has_unfinished: bool, pending_pause: bool, **more: Any) -> tuple[Any, ...]:
            """From 0.36 it also gathers a state of each rank's scheduler, if there is one."""
            return (
                any_has_work(group, has_unfinished),
                pending_pause,
                *(each and [each] * 2 for each in more.values()),
            )

        return mock.patch.multiple(
            ParallelConfig,
            create=True,
            has_unfinished_dp=staticmethod(any_has_work),
            sync_dp_state=staticmethod(agree),
        )
