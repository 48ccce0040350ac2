import importlib.util

import pytest

from kv_patches.omni.standalone import adapter
from kv_patches.runtime.build import Build
from tests.e2e.omni_standalone import rig


@pytest.fixture(scope="session")
def new_folder(tmp_path_factory):
    """Makes one for some servers' configs and logs, with the toy model in it."""
    if not importlib.util.find_spec("vllm_omni"):
        pytest.skip("vllm-omni is not installed")
    if reason := adapter.refusal(Build.installed()):
        pytest.skip(reason)
    return lambda: rig.write_model(tmp_path_factory.mktemp("omni") / "model").parent


@pytest.fixture(scope="module")
def folder(new_folder):
    return new_folder()
