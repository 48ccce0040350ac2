"""A prefill and a decode server, the requests between them, and an audit of each transfer."""

import contextlib
import functools
import json
import random
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from vllm.v1.request import RequestStatus

from kv_patches.dcp.layout import Layout
from kv_patches.verify import Fault
from kv_patches.verify.harness.dcp.caches import ONE_CACHE_GROUP, Model
from kv_patches.verify.harness.dcp.copy_engine import CopyEngine
from kv_patches.verify.harness.dcp.servers import AscendRank, AscendServer, scripted_host

Params = dict[str, Any]


@dataclass
class Audit:
    problems: list[str] = field(default_factory=list)
    """Empty for a right transfer, and for a load error that is reported as it should be."""
    refused: bool = False
    """The decode side reported a load error."""
    held: int = 0
    """How many prefill ranks still hold the request."""
    descriptors: int = 0

    @property
    def faults(self) -> list[str]:
        """For a transfer that can be served."""
        held = [f"{self.held} prefill ranks are never released"] if self.held else []
        return self.problems + ["the transfer fails"] * self.refused + held


@dataclass
class Deployment:
    model: Model
    prefill: AscendServer
    decode: AscendServer
    transport: CopyEngine
    blocks: int
    requests: int = 0

    def tables(self, server: AscendServer, tokens: int, order: str) -> list[list[int]]:
        side = server.ranks[0].caches.side
        ids = list(range(1, self.blocks))
        if order == "random":
            random.Random(f"{self.requests} {server is self.decode}").shuffle(ids)
        elif order == "descending":
            ids.reverse()
        return [
            ids[: -(-tokens // (side.block_size * self.model.shards(side)))],
            *[ids[-1:]] * self.model.state,
        ]

    def hand_off(self, tokens: int, order: str = "random", fill: bool = True) -> Params:
        """Has the prefill server compute a prompt. Returns the `kv_transfer_params` that a proxy gets."""
        self.requests += 1
        computed = tokens - self.model.state
        tables = self.tables(self.prefill, computed, order)
        # An earlier deployment's done signal may still wait for a listener on one of these ports.
        request = _request(f"prefill-{self.requests}-{self.name}", computed, {"do_remote_decode": True})
        scheduler = self.prefill.scheduler
        scheduler.update_state_after_alloc(request, None, 0)
        _, params = _finish(scheduler, request, tables)
        metadata = scheduler.build_connector_meta(None)
        for rank in self.prefill.ranks:
            if fill:
                rank.caches.fill(range(computed), tables)
            rank.start(metadata)
        return json.loads(json.dumps(params))

    def admit(self, params: Params, tokens: int, cached: int, tables: list[list[int]] | None) -> Any:
        """What the decode scheduler sends to its ranks. Without `tables`, it rejects the request."""
        request, scheduler = _request(f"decode-{self.requests}", tokens, params), self.decode.scheduler
        if tables is None:
            _finish(scheduler, request, [])
        else:
            new = self._new_blocks(tables, cached)
            blocks = SimpleNamespace(
                get_block_ids=lambda: tuple(tables),
                get_unhashed_block_ids=lambda: new[0],
                get_unhashed_block_ids_all_groups=lambda: new,
            )
            external, _ = scheduler.get_num_new_matched_tokens(request, cached)
            scheduler.update_state_after_alloc(request, blocks, external)
        return scheduler.build_connector_meta(None)

    def _new_blocks(self, tables: list[list[int]], cached: int) -> list[list[int]]:
        side = self.decode.ranks[0].caches.side
        return [tables[0][cached // (side.block_size * self.model.shards(side)) :], *tables[1:]]

    @functools.cached_property
    def name(self) -> str:
        return uuid.uuid4().hex[:8]

    def transfer(
        self,
        tokens: int,
        cached: int = 0,
        rejected: bool = False,
        order: str = "random",
        edit_params: Callable[[Params], object] = lambda params: None,
        edit_metadata: Callable[[Any], object] = lambda metadata: None,
    ) -> Audit:
        """Sends one request through. `cached` tokens are a prefix hit on the decode side."""
        audit, params = Audit(), self.hand_off(tokens, order)
        remote_id = params["remote_request_id"]
        edit_params(params)
        tables = self.tables(self.decode, tokens, order)
        wanted = range(0) if rejected else range(cached, tokens - self.model.state)
        releases: Counter[AscendRank] = Counter()

        def on_read(rank: AscendRank) -> None:
            if remote_id not in rank.worker.kv_send_thread.task_tracker.reqs_to_process:
                audit.problems.append("a prefill rank is read after it has freed the request")

        self.transport.writes, self.transport.on_read = [], on_read
        try:
            metadata = self.admit(params, tokens, cached, None if rejected else tables)
            edit_metadata(metadata)
            # One rank at a time, so that a release that comes too early always shows.
            for rank in self.decode.ranks:
                rank.caches.fill(range(0), tables)
                rank.start(metadata)
                rank.wait()
                releases.update(each for each in self.prefill.ranks if remote_id in each.report()[0])
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1].name
            return Audit([f"the decode server crashes with {type(error).__name__} in {place}"])

        self._audit_decode(audit, wanted, tables, cached)
        if self.transport.wrote_twice():
            audit.problems.append("some bytes are written twice")
        if any(count > 1 for count in releases.values()):
            audit.problems.append("a prefill rank is released twice")
        audit.problems = list(dict.fromkeys(audit.problems))
        audit.held, audit.descriptors = len(self.prefill.ranks) - len(releases), len(self.transport.writes)
        return audit

    def _audit_decode(self, audit: Audit, wanted: range, tables: list[list[int]], cached: int) -> None:
        request_id = f"decode-{self.requests}"
        new = {block for table in self._new_blocks(tables, cached) for block in table}
        for index, rank in enumerate(self.decode.ranks):
            finished, failed, invalid = rank.report()
            if wanted and request_id not in finished:
                audit.problems.append("the request waits for ever")
            elif request_id in finished and not wanted:
                audit.problems.append(
                    "a load that the scheduler does not await is reported, which crashes it"
                )
            if invalid - new:
                audit.problems.append("a load error names another request's blocks")
            if failed or invalid:
                audit.refused = True
            elif wrong := rank.caches.wrong_layers(wanted, tables):
                audit.problems.append(f"decode rank {index} has wrong KV in {wrong[0]}, with no error")


def _finish(connector: Any, request: Any, tables: list[list[int]]) -> Any:
    if ONE_CACHE_GROUP:
        return connector.request_finished(request, tables[0] if tables else [])
    return connector.request_finished(request, tuple(tables))


def _request(request_id: str, tokens: int, params: Params) -> Any:
    return SimpleNamespace(
        request_id=request_id,
        prompt_token_ids=range(tokens),
        output_token_ids=[0],
        status=RequestStatus.FINISHED_LENGTH_CAPPED,
        kv_transfer_params=params,
    )


@contextlib.contextmanager
def deploy(
    model: Model,
    prefill: Layout,
    decode: Layout,
    blocks: int = 24,
    transport: CopyEngine | None = None,
    dp_rank: int = 0,
    nodes: int = 1,
    configured_tp: int | None = None,
) -> Iterator[Deployment]:
    """`configured_tp` is the prefill TP in the decode server's configuration, if not the true one."""
    transport = transport or CopyEngine()

    def sizes(prefill_tp: int) -> dict[str, Any]:
        return {
            "prefill": {"tp_size": prefill_tp, "dp_size": dp_rank + 1, "pp_size": prefill.pp},
            "decode": {"tp_size": decode.tp, "dp_size": 1},
        }

    with scripted_host(transport), contextlib.ExitStack() as stack:
        producer = AscendServer(
            "kv_producer", model, prefill, sizes(prefill.tp), blocks, transport, dp_rank, nodes
        )
        stack.callback(producer.close)
        # A decode server listens on no port. Its kv_port still enters the engine's lookup of hosts.
        port = producer.kv_port + 1
        consumer = AscendServer(
            "kv_consumer", model, decode, sizes(configured_tp or prefill.tp), blocks, transport, kv_port=port
        )
        stack.callback(consumer.close)
        yield Deployment(model, producer, consumer, transport, blocks)


def require_right(*cases: tuple[Model, Layout, Layout]) -> None:
    """Raises `Fault` unless a prompt of five blocks and a token arrives whole in each layout."""
    faults = []
    for model, prefill, decode in cases:
        with deploy(model, prefill, decode) as deployment:
            if found := deployment.transfer(5 * decode.block_size + 1).faults:
                faults.append(f"{model}, {prefill} to {decode}: {found[0]}")
    if faults:
        raise Fault(faults[0] + f" (and {len(faults) - 1} more layouts go wrong)" * (len(faults) > 1))
