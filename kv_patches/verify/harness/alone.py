"""What a seeded request gets from an idle server, which has the same runner and nothing in flight."""

import functools
from dataclasses import replace

from kv_patches.verify.harness.engine import Setup
from kv_patches.verify.harness.jobs import Client, Job
from kv_patches.verify.harness.server.core import Server


@functools.cache
def _idle_server(v2_runner: bool, npu: bool, images: bool, mrope: bool, lora: bool) -> Server:
    setup = Setup(async_scheduling=False, v2_runner=v2_runner, npu=npu, mrope=mrope)
    return Server(replace(setup, encoder_cache=64 * images, max_loras=int(lora)))


def answer(setup: Setup, job: Job) -> list[int]:
    server = _idle_server(
        setup.v2_runner, setup.npu, bool(job.images or setup.mrope), setup.mrope, bool(job.adapter)
    )
    client = Client(job)
    for turn in range(len(job.inputs)):
        server.add(job.request(turn) | {"arrival_time": 0.0}, client)
    while server.has_work:
        server.step()
    return client.stream
