import importlib.util

import pytest

from kv_patches.omni.standalone import adapter
from kv_patches.runtime.build import Build


@pytest.fixture(scope="session")
def supported():
    if not importlib.util.find_spec("vllm_omni"):
        pytest.skip("vllm-omni is not installed")
    if reason := adapter.refusal(Build.installed()):
        pytest.skip(reason)
