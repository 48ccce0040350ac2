import functools
import importlib.util

import pytest

from kv_patches.omni.standalone import adapter
from kv_patches.runtime.build import Build


@functools.cache
def _refusal():
    if not importlib.util.find_spec("vllm_omni"):
        return "vllm-omni is not installed"
    return adapter.refusal(Build.installed())


@pytest.fixture(scope="session")
def supported():
    """For tests that need a vllm-omni on which standalone stages run."""
    if _refusal():
        pytest.skip(_refusal())


@pytest.fixture(scope="session")
def serve():
    pytest.importorskip("vllm_omni")
    from kv_patches.verify.harness import omni_stage

    return omni_stage


@pytest.fixture(scope="session")
def configure(supported, serve, tmp_path_factory):
    """The engine of `vllm serve` for one of vllm-omni's own pipelines, before it starts anything."""

    def configure(deploy, *flags):
        words = serve.write_model(tmp_path_factory.mktemp("model"), deploy)
        return serve.configure(serve.parse(*words, *map(str, flags)))

    return configure
