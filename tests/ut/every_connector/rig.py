"""A registered connector's real scheduler half in the simulation, with its worker half scripted.

The ranks load what the scheduler gives the connector to load, in the step whose metadata names that load.
They report a save when the connector has asked for one.
"""

import copy
from dataclasses import dataclass, field, replace
from random import Random
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kv_patches.engine import proved
from kv_patches.engine.children import leaf_connectors
from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness import peer, schedulers
from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Job
from kv_patches.verify.harness.simulation import Scenario
from tests.ut.every_connector.call_order import CallOrder, finishing_method
from tests.ut.every_connector.strict import MayFail
from tests.ut.every_connector.table import FAILING, LAST_STEP, QUIET

BLOCK = 4
_NOTHING_STORED = peer.Load(0)


@dataclass(frozen=True)
class RoutedJob(Job):
    params: dict | None = field(default=None, compare=False)
    """The `kv_transfer_params` that its router sends."""

    def _sampling(self):
        sampling = super()._sampling()
        sampling.extra_args = self.params and {"kv_transfer_params": copy.deepcopy(self.params)}
        return sampling


def scenario(row, seed):
    random = Random(seed)
    role = row.roles[seed % len(row.roles)]
    transfer = {"kv_connector": row.name, "kv_role": role, "kv_connector_extra_config": row.extra(role)}
    transfer["kv_connector_module_path"] = row.module
    setup = Setup(
        block_size=BLOCK,
        async_scheduling=random.random() < 0.8,
        v2_runner=random.random() < 0.4,
        policy=random.choice(["fcfs", "fcfs", "priority"]),
        prefix_caching=random.random() < 0.5,
        token_budget=random.choice([8, 16, 64]),
        long_prefill_threshold=random.choice([0, 8, 8]),
        transfer=transfer | {"kv_load_failure_policy": random.choice(["recompute", "recompute", "fail"])},
    )
    texts = [random.sample(range(100), 28) for _ in range(3)]
    jobs = [_job(row, random, index, random.choice(texts), role, seed == QUIET) for index in range(5)]
    longest = max(len(job.prompt) + job.max_tokens for job in jobs)
    pool = 64 if seed == QUIET else longest // BLOCK + random.choice([2, 2, 3, 5])
    if seed in (LAST_STEP, FAILING):
        setup = replace(setup, async_scheduling=True, v2_runner=False, policy="fcfs", prefix_caching=False)
        setup = replace(setup, transfer=transfer | {"kv_load_failure_policy": "recompute"})
        setup = replace(setup, token_budget=16, long_prefill_threshold=8)
        if seed == LAST_STEP:
            pool, jobs = (
                5,
                [_job_of(row, role, at, texts[at][:length], 1) for at, length in enumerate((16, 8))],
            )
        else:
            pool, jobs = 16, [_job_of(row, role, 0, texts[0], 4, peer.Load(8, ticks=(0,), fails_on=(0,)))]
    variants = schedulers.variants()
    variant = variants.get(f"vllm-ascend {row.scheduler}") or variants["vllm"]
    return Scenario(variant(replace(setup, pool=row.blocks(pool), **row.setup)), tuple(jobs), seed=seed)


def _job(row, random, index, text, role, quiet):
    prompt = tuple(text[: BLOCK * random.randint(2, 6) - random.choice(row.short_by)])
    arrives = random.choice([0, 0, random.randint(0, 8), random.randint(8, 25)])
    load = peer.Load(
        BLOCK * random.randint(0, len(prompt) // BLOCK),
        ticks=(0 if row.ends_jobs else random.randint(0, 4),),
        fails_on=(0,) * (not quiet and random.random() < row.failing),
        fails_from=random.choice([0, random.randrange(len(prompt))]),
        heals=random.random() < 0.6,
    )
    return replace(
        _job_of(row, role, index, prompt, random.randint(1, 9), load, saving=random.randint(0, 3)),
        arrives=arrives,
        aborts=arrives + random.randint(1, 5) if not quiet and random.random() < 0.25 else None,
        priority=random.randint(0, 2),
    )


def _job_of(row, role, index, prompt, max_tokens, load=_NOTHING_STORED, saving=1):
    name = f"{row.id_prefix}request{index}-0123abcd"  # The API server gives each id such an ending.
    transfers = peer.Transfers(load, (peer.Save(ticks=(saving,), hands_off=row.hands_off),))
    params = row.params(role, name, len(prompt), -(-len(prompt) // BLOCK))
    return RoutedJob(
        name, tuple(prompt), 1 if role == "kv_producer" else max_tokens, transfers, params=params
    )


class _Worker(peer.PeerConnector):
    """`Run` starts its transfers, since the metadata that it is given is the real connector's."""

    answer = None

    def start_load_kv(self, *args, **kwargs):
        self._reports = type(self._reports)()
        self.peer.poll(self.rank, self.child, self._reports)

    def build_connector_worker_meta(self):
        return self.answer


class Run(MayFail):
    def __init__(self, row, seed):
        self.row, self.loaded_tokens = row, 0
        self.stored_tokens = 0
        """How many tokens the store has of the request that the connector is looking up."""
        self._offers, self._unnamed, self._orders, self._sent_whole = {}, [], {}, set()
        row.before_import()
        create = KVConnectorFactory.create_connector

        def create_half(config, role, *args, **kwargs):
            if role.name == "WORKER":
                return _Worker(config, role, *args, **kwargs)
            row.add_groups(*args, *kwargs.values())
            half = row.build(self, lambda: create(config, role, *args, **kwargs), config)
            # The ranks have no handshake to offer, and with one a connector would start to listen.
            half.set_xfer_handshake_metadata = half.set_xfer_handshake_metadata_pp_aware = mock.Mock()
            return half

        with mock.patch.object(KVConnectorFactory, "create_connector", create_half):
            super().__init__(scenario(row, seed))
        connector = self.scheduler.connector
        wrap(connector, "get_num_new_matched_tokens", self._look_up)
        wrap(connector, "update_state_after_alloc", self._admit)
        wrap(connector, finishing_method(connector), self._finish)
        wrap(connector, "build_connector_meta", self._build)
        may_decline = proved.is_among(leaf_connectors(connector)[0], proved.DECLINED)
        CallOrder(self.scheduler, self.peer.failed, proved.may_start_again(self.scheduler), may_decline)

    def _script(self, request):
        """The request that keeps an idle 0.18 stepping comes with none."""
        if not self.peer.scripts[request.request_id].load:
            self.peer.scripts[request.request_id] = peer.Transfers(_NOTHING_STORED, (peer.Save(),))
        return self.peer.scripts[request.request_id]

    def _look_up(self, match, request, num_computed_tokens):
        load = self._script(request).load
        self.stored_tokens = 0 if load.heals and request in self.peer.failed else load.tokens
        offer = match(request, num_computed_tokens)
        self._offers[request] = num_computed_tokens, offer[1]
        return offer

    def _admit(self, admit, request, blocks, num_external_tokens):
        admit(request, blocks, num_external_tokens)
        if num_external_tokens:
            (start, is_async), load = self._offers[request], self._script(request).load
            fails_on = () if load.heals and request in self.peer.failed else load.fails_on
            self.peer.prompts[request] = list(request.all_token_ids)
            self.loaded_tokens += num_external_tokens
            positions = range(start, start + num_external_tokens)
            load = replace(load, sync=not is_async, fails_on=fails_on)
            self._order(request, load, tables=blocks.get_block_ids(), positions=positions)

    def _finish(self, finish, request, block_ids):
        saves, params = finish(request, block_ids)
        if saves:
            tables = block_ids if isinstance(block_ids, tuple) else (block_ids,)
            if any(each.request is request and not each.is_sync for each in self.peer.open):
                tables = ()  # It ends during its load, so the connector has nothing of it to save.
            self._order(request, self._script(request).saves[0], tables=list(map(list, tables)))
        elif params and self.row.hands_off:
            raise Fault(f"request {request.request_id} handed off no blocks")
        return saves, params

    def _order(self, request, script, **details):
        self._unnamed.append(self.peer.order(request, script, **details))

    def _build(self, build, scheduler_output):
        metadata = build(scheduler_output)
        for name in self.row.sends(metadata) if self.setup.transfer["kv_role"] == "kv_producer" else ():
            if name in self._sent_whole:
                raise Fault(f"request {name} was sent a second time")
            self._sent_whole.add(name)
        named = self.row.loads and self.row.loads(metadata)
        starting = [each for each in self._unnamed if not (self.row.loads and each.positions)]
        starting += [e for e in self._unnamed if e not in starting and e.request.request_id in named]
        self._unnamed = [each for each in self._unnamed if each not in starting]
        self._orders[id(scheduler_output)] = starting, self.row.ends_jobs and self.row.ends_jobs(metadata)
        return metadata

    def _run_step(self, run, batch):
        starting, self.server.executor.ranks[0].connector.answer = self._orders.pop(id(batch))
        for each in starting:
            each.started = self.peer.tick + 1
        return super()._run_step(run, batch)
