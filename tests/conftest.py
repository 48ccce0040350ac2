import functools

import pytest
from hypothesis import HealthCheck, settings

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.assessment import State, assess
from kv_patches.runtime.build import Build

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", choices=("cpu", "cuda", "npu"), help="where the end-to-end servers run"
    )
    parser.addoption(
        "--all-selections",
        action="store_true",
        help="run each simulated seed with each patch alone and left out, and not with one of them in turn",
    )


@functools.cache
def count_of(device):
    import torch

    return getattr(torch, device).device_count()


@functools.cache
def assessment_of(name):
    return assess(CATALOGUE[name], Build.installed())


def pytest_runtest_setup(item):
    device = item.config.getoption("--device")
    for marker in item.iter_markers("devices"):
        [needed] = marker.args
        if device != "cpu" and count_of(device) < needed:
            pytest.skip(f"needs {needed} {device} devices, and this host has {count_of(device)}")
    for marker in item.iter_markers("patch"):
        for name in marker.args:
            found = assessment_of(name)
            if found.state not in (State.APPLIED, State.INCOMPATIBLE):
                pytest.skip(f"{name}: {found.reason}")
