"""A prefill and a decode server on the real engine core, for each kind of connector."""

import contextlib
import itertools
from collections import defaultdict

from kv_patches.verify.harness.engine import HIDDEN_SIZE, free_blocks
from kv_patches.verify.harness.handoff.nixl import TO_PREFILL
from kv_patches.verify.harness.mooncake import fleet as mooncake
from kv_patches.verify.harness.nixl import fleet as nixl
from kv_patches.verify.harness.server import model
from tests.ut.routers.api_server import api_server
from tests.ut.routers.routers import DECODE, PREFILL

ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}


class Deployment(contextlib.ExitStack):
    timeout_s = 0
    """By when a prefill server has freed what nobody reads."""

    def __init__(self, schedule, generator):
        super().__init__()
        self.generator, self._used = generator, defaultdict(set)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            self.policy = schedule.policy
            self.prepare()
            self.servers = {
                side: [self.start(ROLES[side], setup) for setup in setups]
                for side, setups in schedule.engines.items()
            }
            on_error.pop_all()
        self.api_servers = {side: api_server(servers) for side, servers in self.servers.items()}

    def rank(self, side, pinned):
        """The DP rank that a router names, if it does."""
        return self.generator.randrange(len(self.servers[side])) if pinned else None

    def deliver(self):
        """The samples of a body need not reach an engine between the same two steps."""
        for each in self.api_servers.values():
            each.core.deliver(lambda: self.generator.random() < 0.85)

    def pair_up(self, pinned):
        """The prefill leg's DP rank, its `kv_transfer_params`, and any that the decode leg gets."""
        return self.rank(PREFILL, pinned), TO_PREFILL, None

    def overwrite_freed_blocks(self):
        """As other traffic may at any time. So a read that comes after the release cannot be lucky."""
        for server in self.servers[PREFILL]:
            pool, [layer] = server.scheduler.kv_cache_manager.block_pool, server.executor.ranks[0].model.stack
            taken = {block.block_id for block in pool.blocks if block.ref_cnt}
            self._used[server] |= taken
            if (freed := self._used[server] - taken) and not server.core.batch_queue:
                self._used[server] = taken
                pool.evict_blocks(freed)
                slots = [block * layer.block_size + at for block in freed for at in range(layer.block_size)]
                tokens = [[0] * HIDDEN_SIZE for _ in slots]
                layer.run(model.BatchRow(range(len(slots)), 0, list(freed), slots, None), tokens)

    def taken_blocks(self, side):
        schedulers = [server.scheduler for server in self.servers[side]]
        return sum(each.kv_cache_config.num_blocks - 1 - free_blocks(each) for each in schedulers)


class Nixl(Deployment):
    timeout_s = nixl.LEASE_S

    def prepare(self):
        self._fleet = self.enter_context(nixl.Fleet(real_library=False))
        self._fleet.network.lands = lambda read: self.generator.random() < 0.6

    def start(self, role, setup):
        return self._fleet.start(role, setup, kv_load_failure_policy=self.policy).server

    def step(self, seconds):
        self._fleet.step(seconds)


class Mooncake(Deployment):
    timeout_s = mooncake.TIMEOUT_S

    def prepare(self):
        self._fleet = self.enter_context(mooncake.MooncakeFleet(policy=self.policy))
        self._transfer_ids = map("xfer-{}".format, itertools.count())

    def start(self, role, setup):
        return self._fleet.start(role, **vars(setup)).server

    def step(self, seconds):
        self._fleet.step(seconds)

    def pair_up(self, pinned):
        """The decode leg names a prefill engine, so the router always chooses that."""
        rank = self.rank(PREFILL, pinned=True)
        source = self._fleet.servers[rank]
        named = {"transfer_id": next(self._transfer_ids)}
        where = {
            "remote_engine_id": source.engine_id,
            "remote_bootstrap_addr": f"http://127.0.0.1:{source.port}",
        }
        return (
            rank,
            {"do_remote_decode": True, "do_remote_prefill": False, **named},
            {"do_remote_decode": False, "do_remote_prefill": True, **named, **where},
        )
