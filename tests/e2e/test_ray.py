"""A prefill server with PP 2 on a real Ray cluster, which was started without KV_PATCHES."""

import pytest

pytest.importorskip("ray")

from tests.e2e import probe
from tests.e2e.pair import DecodeServer, Pair, PrefillServer, ask_all
from tests.e2e.ray_cluster import RayCluster
from tests.e2e.server import FORK, running
from tests.e2e.workloads import LONG_PROMPTS, starved_prefill

pytestmark = pytest.mark.devices(2)

# Where a release has both executors, the first is the one that forwards only listed variables.
FIRST_EXECUTOR = {"VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0", "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm"}


@pytest.fixture(scope="module")
def pair(model, device, logs, expected):
    cluster = RayCluster(2, log=logs / "ray.log", device=device)
    cluster.env["PYTHONPATH"] = probe.ENVIRONMENT["PYTHONPATH"]
    assert "KV_PATCHES" not in cluster.env
    prefill = PrefillServer(
        model,
        *("--distributed-executor-backend", "ray", "--pipeline-parallel-size", 2),
        *starved_prefill(device),
        *probe.ARGUMENTS,
        log=logs / "prefill-ray.log",
        device=device,
        env={**cluster.client_env, **FIRST_EXECUTOR, **probe.ENVIRONMENT},
    )
    decode = DecodeServer(model, log=logs / "decode-ray.log", device=device, env=FORK)
    with running(cluster), running(prefill, decode):
        yield Pair(prefill, decode)


def test_the_plugin_reaches_every_ray_worker(pair):
    probe.assert_workers_are_patched(pair.prefill, 2)


def test_the_prefill_server_frees_its_blocks_on_the_reports_of_both_stages(pair, expected):
    prompts = LONG_PROMPTS.prompts[:24]
    answers = ask_all(pair.complete, prompts, timeout_s=30)
    assert [answer.tokens for answer in answers] == expected(prompts)
    pair.prefill.wait_until_empty()
