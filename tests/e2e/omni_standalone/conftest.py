import importlib.util

import pytest

from kv_patches.omni.standalone import seams
from kv_patches.runtime.build import Build
from tests.e2e.omni_standalone import rig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For the servers' configs and logs, with the toy model in it."""
    if not importlib.util.find_spec("vllm_omni"):
        pytest.skip("vllm-omni is not installed")
    if reason := seams.refusal(Build.installed()):
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("omni")
    rig.write_model(folder / "model")
    return folder
