from dataclasses import replace

import vllm

V = vllm.__version_tuple__[:2]


def within(setup):
    if setup.pooling or (setup.pp > 1 and V < (0, 30) and not setup.npu):
        setup = replace(setup, draft_tokens=0)
    if V < (0, 26) and setup.async_scheduling and any(setup.windows):
        setup = replace(setup, draft_tokens=0)
    if V < (0, 20) and setup.v2_runner:
        setup = replace(setup, recurrent=False)
    return setup


def job_within(job, setup):
    if V < (0, 26) and setup.async_scheduling and any(setup.windows):
        job = replace(job, later_chunks=())
    return job
