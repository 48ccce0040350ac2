"""What the pairs of all connectors have in common."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from kv_patches.runtime import Row
from kv_patches.transfer.handoff import gate
from kv_patches.verify import Fault
from kv_patches.verify.harness.engine import Setup, free_blocks
from kv_patches.verify.harness.handoff.completions import Body, CompletionCall
from kv_patches.verify.harness.server.core import Server

SETUP = Setup(pool=24, prefix_caching=True)


class RoutedPair(contextlib.ExitStack):
    prefill: Server
    decode: Server

    def step(self) -> None:
        raise NotImplementedError

    def route(self, to_prefill: Body, to_decode: Body | None = None) -> CompletionCall:
        """As vllm-router does, with the decode server's answer. A faulty router has two bodies."""
        raise NotImplementedError

    def post(self, server: Server, body: Body, params: Any = None, **fields: Any) -> CompletionCall:
        with deaths_as_faults():
            return CompletionCall(server, {"max_tokens": 4, **body, "kv_transfer_params": params}, **fields)

    def finish(self, completion: CompletionCall) -> CompletionCall:
        self.run(lambda: completion.done)
        return completion

    def run(self, until: Callable[[], object], steps: int = 200) -> None:
        with deaths_as_faults():
            for _ in range(steps):
                if until():
                    break
                self.step()

    def taken_blocks(self) -> tuple[int, int]:
        """On the prefill and the decode server, once they have had the time to free them."""

        def taken() -> tuple[int, int]:
            prefill, decode = (_taken(each.scheduler) for each in (self.prefill, self.decode))
            return prefill, decode

        self.run(lambda: taken() == (0, 0))
        return taken()

    @contextlib.contextmanager
    def counting_prefill(self, server: Server | None = None) -> Iterator[list[int]]:
        """Gives the number of tokens in each request's first step, on `server` or the decode server."""
        chunks: list[int] = []
        scheduler = (server or self.decode).scheduler
        schedule = scheduler.schedule

        def count(*args: Any, **kwargs: Any) -> Any:
            step = schedule(*args, **kwargs)
            chunks.extend(step.num_scheduled_tokens[each.req_id] for each in step.scheduled_new_reqs)
            return step

        with mock.patch.object(scheduler, "schedule", count):
            yield chunks


@contextlib.contextmanager
def unchecked(is_stock: bool) -> Iterator[None]:
    """A server that is built in this block has no check of a hand-off, and adds nothing to one."""
    set_up = Row._set_up

    def without_gates(row: Row, *args: Any) -> None:
        if row.only_if is not gate.is_gated:
            set_up(row, *args)

    with mock.patch.object(Row, "_set_up", without_gates if is_stock else set_up):
        yield


@contextlib.contextmanager
def deaths_as_faults() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = ([each for each in frames if "/vllm" in each.filename] or frames)[-1]
        raise Fault(f"the engine died in {Path(place.filename).name}, at `{place.line}`") from error


def _taken(scheduler: Any) -> int:
    return int(scheduler.kv_cache_config.num_blocks - 1 - free_blocks(scheduler))
