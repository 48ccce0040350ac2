"""`verify NAME` also turns on the rules that NAME needs. They must not be what passes its reproduction."""

import json

import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.assessment import State, assess
from kv_patches.runtime.build import Build
from tests.ut.builds import python

WITH_ONLY_WHAT_IT_NEEDS = """
import importlib, json, os, sys
import kv_patches
from kv_patches.catalogue import CATALOGUE
from kv_patches.verify import child
from kv_patches.verify.harness import host

host.prepare(load_plugins=False)
for name in sys.argv[1:]:
    importlib.import_module("kv_patches.verify." + name.replace("-", "_"))
    if not os.fork():
        os.environ["KV_PATCHES"] = ",".join(CATALOGUE[name].needs)
        kv_patches.register()
        print(json.dumps({name: child.run(name).result}), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_a_fault_remains_with_only_the_rules_that_its_patch_needs():
    pytest.importorskip("vllm")
    build = Build.installed()
    # Where vllm-ascend or vllm-omni is installed, vLLM's own patches are left to vLLM's environment.
    engine = list(build.versions)[-1]
    candidates = [patch for patch in CATALOGUE.patches if patch.needs and patch.engine is engine]
    names = [patch.name for patch in candidates if assess(patch, build).state is State.APPLIED]
    if not names:
        pytest.skip("no patch of this build needs another")
    done = python("-c", WITH_ONLY_WHAT_IT_NEEDS, *names)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    assert results == [{name: "fault"} for name in names], done.stderr[-2000:]
