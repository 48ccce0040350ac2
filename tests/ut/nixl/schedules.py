"""Seeded schedules for a prefill and two decode servers. As a script, it runs them on stock and patched.

The prefill server's free blocks are spoilt after each step, so no late read is right by luck.
A leg is compared with stock's unless it has an excuse, which is one of the named events below.
"""

import importlib
import json
import logging
import multiprocessing
import os
import random
import sys
from dataclasses import dataclass, replace

import kv_patches
from kv_patches.runtime import wrap
from kv_patches.verify import Fault
from kv_patches.verify.harness import host
from tests.ut.simulation.stock_limits import before

MARK = "outcomes: "
RIGHT, FAILED, LEFT, HUNG, WRONG = "right", "failed", "left", "hung", "wrong"
EVENTS = {"request": 10, "late leg": 2, "wait": 3, "repeat": 2, "leave": 2, "congest": 2}
EVENTS |= {"freeze": 2, "cut": 1, "restart": 1}
EVENTS |= {"stall": 2, "forget": 2, "sidecar": 1, "late landing": 2, "pause": 2}
LONG_S = 70
"""More than a lease, and than the limit of a load."""

RIVAL = "two legs had one hand-off, and the first to be read frees it"
OVERTAKEN = "a server or a path stopped while the leg was under way, so a step's lead decides"
IDLE_LEASE = "before 0.22, an idle stock server ends no lease"


@dataclass
class Leg:
    client: object
    node: object
    hand_off: dict
    event: str
    excuse: str | None = None

    @property
    def outcome(self):
        client = self.client
        ending = FAILED if client.failed else LEFT if client.cut_short else RIGHT if client.done else HUNG
        return WRONG if client.complaint() else ending


class Schedule:
    def __init__(self, fleet, seed):
        from kv_patches.verify.harness.nixl.fleet import SETUP
        from kv_patches.verify.harness.nixl.network import Host

        self.fleet, self.draw, self.legs, self.waiting = fleet, random.Random(seed), [], []
        draw = self.draw
        beside = draw.choice([None, None, []])
        setup = replace(SETUP, pool=48, prefix_caching=False, tp=draw.choice([1, 1, 2]))
        clock = Host(clock=draw.choice([0, -5000, 5000]))
        self.prefill = fleet.start(
            "kv_producer", setup, clock, beside, engine_id=draw.choice([None, "fixed"])
        )
        self.decodes = [
            fleet.start("kv_consumer", replace(SETUP, tp=tp), beside=beside, kv_load_failure_policy=policy)
            for tp, policy in zip(draw.choice([(1, 1), (1, 2), (2, 1)]), ("fail", "recompute"), strict=True)
        ]
        self._step, fleet.step = fleet.step, self.step
        self.event, self.loaded = None, {}
        for node in self.decodes:
            self.count_loaded_tokens(node.scheduler)

    def count_loaded_tokens(self, scheduler):
        """They are the tokens before the first that the decode server computes."""

        def schedule(inner):
            output = inner()
            for request in output.scheduled_new_reqs:
                self.loaded.setdefault(request.req_id, request.num_computed_tokens)
            return output

        wrap(scheduler, "schedule", schedule)

    def step(self, *seconds):
        self._step(*seconds)
        pool = self.prefill.scheduler.kv_cache_manager.block_pool
        free = [block.block_id for block in pool.blocks if not block.ref_cnt and not block.is_null]
        for shard in self.prefill.server.executor.stages[0].model.stack[0].shards:
            shard[free] = -1

    def prefilled(self):
        from kv_patches.verify.harness.jobs import job
        from kv_patches.verify.harness.nixl.fleet import REMOTE_DECODE

        prompt = (
            len(self.legs) + len(self.waiting),
            *self.draw.choices(range(90), k=self.draw.randint(2, 14)),
        )
        work = job(f"job {prompt[0]}", 0, 4, prompt=prompt)
        return work, self.fleet.ask(self.prefill, work, REMOTE_DECODE).hand_off

    def send(self, work, hand_off, excuse=None, node=None):
        node = node or self.draw.choice(self.decodes)
        work = replace(work, name=f"leg {len(self.legs)}")
        self.legs.append(Leg(node.send(work, hand_off), node, hand_off, self.event, excuse))
        return self.legs[-1]

    def excuse_unfinished(self, reason=OVERTAKEN):
        for leg in self.legs:
            if not leg.client.done:
                leg.excuse = reason

    def start_a_read(self):
        """A new leg, and its reads once they are posted. The legs before it have had time to end."""
        fleet = self.fleet
        fleet.run(bool, steps=12)
        request, earlier = self.prefilled(), list(fleet.network.reads)
        self.excuse_unfinished()
        with fleet.network.congested():
            leg = self.send(*request)
            fleet.run(bool, steps=4)
        return leg, [read for read in fleet.network.reads if read not in earlier]

    def act(self, event):
        fleet, draw, self.event = self.fleet, self.draw, event
        recent = draw.choice(self.legs[-3:]) if self.legs else None
        if event == "late leg":
            self.waiting.append(self.prefilled())
        elif event == "wait":
            fleet.wait(draw.choice([1, 8, 33]))
        elif event == "repeat" and recent and recent.hand_off:
            recent.excuse = RIVAL
            self.send(recent.client.job, recent.hand_off, RIVAL)
        elif event == "leave" and recent and not recent.client.done:
            recent.node.abort(recent.client)
        elif event == "request":
            self.send(*self.prefilled())
        elif event not in ("repeat", "leave"):
            getattr(self, event.replace(" ", "_"))()

    def congest(self):
        self.send(*self.prefilled())
        seconds = self.draw.choice([2, 12, LONG_S])
        if seconds == LONG_S and before("0.22"):
            self.excuse_unfinished(IDLE_LEASE)
        with self.fleet.network.congested():
            self.fleet.wait(seconds)

    def interrupt(self, interruption):
        self.send(*self.prefilled())
        seconds = self.draw.choice([3, LONG_S])
        if seconds == LONG_S:
            self.excuse_unfinished()
        with interruption:
            self.fleet.wait(seconds)

    def freeze(self):
        self.interrupt(self.prefill.frozen())

    def stall(self):
        self.interrupt(self.fleet.network.stalled())

    def cut(self):
        self.excuse_unfinished()
        self.fleet.network.cut(self.prefill.host)

    def restart(self):
        self.excuse_unfinished()
        self.prefill = self.fleet.restart(self.prefill)

    def forget(self):
        self.fleet.network.forget()
        self.send(*self.prefilled())
        self.fleet.wait(3)

    def sidecar(self):
        """The server dies under a read, and is back long before the sidecar closes its connections."""
        self.start_a_read()
        self.excuse_unfinished()
        dead = self.prefill.host
        dead.has_sidecar = True
        self.prefill.kill()
        self.fleet.wait(5)
        self.fleet.network.forget()
        self.prefill = self.fleet.restart(self.prefill)
        self.send(*self.prefilled())
        self.fleet.wait(LONG_S)
        dead.has_sidecar = False

    def late_landing(self):
        """A read lands after its error, while a local request wants every block of that decode server."""
        from kv_patches.verify.harness.jobs import job

        leg, reads = self.start_a_read()
        with self.fleet.network.congested():
            for read in reads:
                read.error = "NIXL_ERR_BACKEND"
            self.fleet.run(bool, steps=10)
            setup = leg.node.setup
            prompt = (
                len(self.legs),
                *self.draw.choices(range(90), k=(setup.pool - 2) * setup.block_size - 2),
            )
            self.send(job("local", 0, 8, prompt=prompt), None, node=leg.node)
            self.fleet.run(lambda: self.legs[-1].client.stream, steps=10)

    def pause(self):
        leg, _ = self.start_a_read()
        with leg.node.paused():
            self.fleet.wait(self.draw.choice([3, LONG_S]))

    def run(self):
        try:
            for event in self.draw.choices(list(EVENTS), list(EVENTS.values()), k=14):
                self.act(event)
                self.fleet.run(bool, steps=self.draw.choice([0, 1, 2, 12]))
            self.event = "late leg"
            for request in self.waiting:
                self.send(*request, IDLE_LEASE if before("0.22") else None)
            self.fleet.wait(120, until=lambda: all(leg.client.done for leg in self.legs))
            self.fleet.check_drained(within_s=LONG_S)
        except Fault as fault:
            return self.result(str(fault))
        result = self.result(None)
        again = [self.fleet.ask(leg.node, leg.client.job).complaint() for leg in self.legs]
        return result | {"fault": next(filter(None, again), None)}

    def result(self, fault):
        legs = [
            {
                "event": leg.event,
                "outcome": leg.outcome,
                "loaded": self.loaded.get(leg.client.job.id, 0),
                "excuse": leg.excuse,
            }
            for leg in self.legs
        ]
        return {"legs": legs, "fault": fault}


def _outcomes(selection, seeds):
    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    from kv_patches.verify.harness.nixl.fleet import Fleet

    results = []
    for seed in range(seeds):
        with Fleet(real_library=False) as fleet:
            results.append(Schedule(fleet, seed).run())
    return results


def _main(seeds):
    """A process cannot take a patch off, so this one forks for each side."""
    host.prepare(load_plugins=False)
    logging.disable(logging.ERROR)
    importlib.import_module("kv_patches.verify.harness.nixl.fleet")
    results = []
    for selection in ("0", "1"):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.append(pool.apply(_outcomes, (selection, seeds)))
    print(MARK + json.dumps(results))


if __name__ == "__main__":
    _main(int(sys.argv[1]))
