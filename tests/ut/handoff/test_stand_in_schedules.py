"""The simulation's seeded schedules, with images that the decode server has only stand-ins for."""

from dataclasses import replace
from random import Random

import pytest

pytest.importorskip("vllm.utils.hashing")

from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.stand_ins import FILLER, PIXELS, TOKEN_IDS, StandInSimulation, with_stand_ins
from tests.ut.simulation import schedules

pytestmark = pytest.mark.patch("worker.stand-in-media")


def as_decode_leg(random, job):
    """There are few shapes, so that requests for other images meet under one stand-in."""
    offset, length = random.choice([0, 1]), random.choice([3, 3, 6])
    if job.transfers.load is None or job.max_tokens is None or len(job.prompt) < offset + length:
        return job
    image = Image(offset, length, content=random.randrange(3))
    return with_stand_ins(job.with_images(image), random.choice([FILLER, FILLER, TOKEN_IDS, PIXELS]))


@pytest.mark.parametrize("seed", range(1, 80, 2))
def test_no_request_is_answered_from_a_stand_in(seed):
    """Odd seeds have the loads that fail, end early and go through `MultiConnector`, in a small pool."""
    scenario = schedules.scenario(seed, lambda setup: setup)
    random, setup = Random(f"stand-ins {seed}"), scenario.setup
    jobs = [as_decode_leg(random, job) for job in scenario.jobs]
    StandInSimulation(replace(setup, encoder_cache=0 if setup.pooling else 16), *jobs, seed=seed).run()
