"""Seeded schedules for a prefill and two decode servers. As a script, it runs them on stock and patched.

The prefill server's free blocks are spoilt after each step, so no late read is right by luck.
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
from kv_patches.verify import Fault
from kv_patches.verify.harness import host
from tests.ut.simulation.stock_limits import before

MARK = "outcomes: "
RIGHT, FAILED, LEFT, HUNG, WRONG = "right", "failed", "left", "hung", "wrong"
EVENTS = {"request": 10, "late leg": 2, "wait": 3, "repeat": 2, "leave": 2, "congest": 2}
EVENTS |= {"freeze": 2, "cut": 1, "restart": 1}


@dataclass
class Leg:
    client: object
    node: object
    hand_off: dict
    is_disturbed: bool = False
    """It had a rival, or its server froze or went away before it ended. Then timing decides."""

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

    def send(self, work, hand_off, is_disturbed=False):
        node = self.draw.choice(self.decodes)
        work = replace(work, name=f"leg {len(self.legs)}")
        self.legs.append(Leg(node.send(work, hand_off), node, hand_off, is_disturbed))

    def disturb(self):
        for leg in self.legs:
            leg.is_disturbed |= not leg.client.done

    def act(self, event):
        fleet, draw = self.fleet, self.draw
        recent = draw.choice(self.legs[-3:]) if self.legs else None
        if event == "late leg":
            self.waiting.append(self.prefilled())
        elif event == "wait":
            fleet.wait(draw.choice([1, 8, 33]))
        elif event == "repeat" and recent:
            recent.is_disturbed = True
            self.send(recent.client.job, recent.hand_off, is_disturbed=True)
        elif event == "leave" and recent and not recent.client.done:
            recent.node.abort(recent.client)
        elif event in ("request", "congest", "freeze"):
            self.send(*self.prefilled())
        if event == "congest":
            with fleet.network.congested():
                fleet.wait(draw.choice([2, 12]))
        elif event == "freeze":
            self.disturb()
            with self.prefill.frozen():
                fleet.wait(draw.choice([3, 70]))
        elif event == "cut":
            self.disturb()
            fleet.network.cut(self.prefill.host)
        elif event == "restart":
            self.disturb()
            self.prefill = fleet.restart(self.prefill)

    def run(self):
        for event in self.draw.choices(list(EVENTS), list(EVENTS.values()), k=14):
            self.act(event)
            self.fleet.run(bool, steps=self.draw.choice([0, 1, 2, 12]))
        for request in self.waiting:
            # An idle stock server ends no lease there.
            self.send(*request, is_disturbed=before("0.22"))
        self.fleet.wait(120, until=lambda: all(leg.client.done for leg in self.legs))
        legs = [(leg.outcome, leg.is_disturbed) for leg in self.legs]
        try:
            self.fleet.check_drained(within_s=70)
        except Fault as fault:
            return {"legs": legs, "fault": str(fault)}
        again = [self.fleet.ask(leg.node, leg.client.job).complaint() for leg in self.legs]
        return {"legs": legs, "fault": next(filter(None, again), None)}


def _outcomes(selection, seeds):
    os.environ["KV_PATCHES"] = selection
    kv_patches.register()
    from kv_patches.verify.harness.nixl.fleet import Fleet

    results = []
    for seed in range(seeds):
        try:
            with Fleet(real_library=False) as fleet:
                results.append(Schedule(fleet, seed).run())
        except Fault as fault:
            results.append({"legs": [], "fault": str(fault)})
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
