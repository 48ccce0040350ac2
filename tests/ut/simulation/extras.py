"""Draws what a schedule has beside greedy text: images, adapters, seeds, DP, pauses and late writes.

They are drawn apart from the rest, so that a seed keeps its requests and transfers with them and without.
"""

from dataclasses import replace

from kv_patches.verify.harness.jobs import Sampling
from kv_patches.verify.harness.server.answers import Image
from kv_patches.verify.harness.server.loop import Pause

LONGEST_IMAGE = 6


def for_setup(random, setup):
    images = random.random() < 0.4 and not setup.pooling
    hybrid_hits = random.random() < 0.5 and setup.recurrent
    return replace(
        setup,
        prefix_caching=setup.prefix_caching or hybrid_hits,
        encoder_cache=random.choice([LONGEST_IMAGE, LONGEST_IMAGE, 16]) * images,
        mrope=random.random() < 0.6 and images,
        max_loras=random.choice([0, 0, 0, 1, 2]),
        dp=random.random() < 0.15,
        late_writes=random.random() < 0.4,
    )


def for_job(random, job, setup):
    job = replace(job, adapter=random.randint(0, 2) * bool(setup.max_loras))
    if random.random() < 0.4 and job.max_tokens:
        alone = job.later_chunks or job.request_id
        n = random.choice([1, 1, 1, 2, 3])
        sampling = Sampling(random.randrange(1000), penalties=random.random() < 0.4, n=1 if alone else n)
        job = replace(job, sampling=sampling)
    return job.with_images(*_images(random, job)) if setup.encoder_cache else job


def _images(random, job):
    """There are few kinds, so that requests share them in both caches. A prompt starts and ends with text."""
    offset = random.choice([1, 1, 2, 5])
    while random.random() < 0.8 and offset + (length := random.choice([2, 4, LONGEST_IMAGE])) < len(
        job.prompt
    ):
        yield Image(offset, length, content=random.randrange(2), width=random.choice([2, 2, 3]))
        offset += length + random.choice([0, 1, 4])


def pauses(random):
    ticks = sorted(random.sample(range(1, 12), random.choice([0, 0, 0, 1, 1, 2])))
    modes = ["keep", "keep", "wait", "abort"]
    return tuple(Pause(at, random.choice(modes), random.random() < 0.6, random.randint(0, 4)) for at in ticks)


def waves(random):
    return tuple(random.sample(range(40), random.randint(0, 2)))
