"""What patches need of each other, in fresh processes on a toy engine."""

import json
from dataclasses import replace

import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.selection import Catalogue
from tests.ut.builds import python, toy_build

# `top` and `side` need `middle`, which needs `base`, which needs `middle` in turn.
SERVER = """
import json, logging, os
from kv_patches.runtime import VLLM, Hook, Patch, defines
from kv_patches.runtime.activation import activate, states
from kv_patches.runtime.selection import Catalogue

logging.basicConfig(level="INFO")
landed = []

def patch(name, *needs):
    def apply(module):
        getattr(module, name)()
        landed.append(name)

    return Patch(
        f"toy.{name}", "", (), VLLM, "", (),
        {"it has the fix": defines(f"vllm.core:fixed_{name}")},
        (Hook("vllm.core", apply, (f"{name}()",)),),
        unsupported={"it cannot have it": defines(f"vllm.core:unfit_{name}")},
        needs=tuple(f"toy.{other}" for other in needs),
    )

patches = patch("base", "middle"), patch("top", "middle"), patch("middle", "base"), patch("side", "middle")
activate(Catalogue((*patches, patch("alone"))), os.environ["KV_PATCHES"])
import vllm.core
print(json.dumps([landed, {name[4:]: state for name, state in states().items()}]))
"""
CORE = "".join(f"def {name}(): pass\n" for name in ("base", "top", "middle", "side", "alone"))


@pytest.fixture
def start(tmp_path):
    def start(value, core=CORE):
        toy_build(tmp_path, core=core)
        return python("-c", SERVER, path=[tmp_path], KV_PATCHES=value)

    return start


def test_what_a_patch_needs_lands_once_in_catalogue_order_and_stays_disabled(start):
    done = start("toy.side,toy.top,-toy.base,-toy.middle")
    landed, states = json.loads(done.stdout)
    assert landed == ["base", "top", "middle", "side"]
    assert [name for name in states if states[name] == "disabled"] == ["base", "middle", "alone"]
    for name in ("base", "middle"):
        (line,) = (line for line in done.stderr.splitlines() if f"kv-patches: toy.{name}" in line)
        assert "disabled" in line
        assert "needed by toy.top, toy.side" in line


@pytest.mark.parametrize(
    ("sign", "landed"), [("fixed_middle", ["top"]), ("unfit_middle", ["top"]), ("fixed_top", [])]
)
def test_a_patch_with_no_work_on_the_build_brings_nothing(start, sign, landed):
    assert json.loads(start("toy.top", f"{CORE}{sign} = 1").stdout)[0] == landed


@pytest.mark.parametrize("value", ["1", "all,-toy.base,-toy.middle", "toy.top,toy.side,toy.alone"])
@pytest.mark.parametrize(
    "core",
    [CORE.replace("base", "moved"), f"{CORE}del base", CORE.replace("base(): pass", "base(): 1 / 0")],
    ids=["in the source", "after import", "as it lands"],
)
def test_a_drift_in_a_needed_patch_stops_start_up_and_the_remedy_works(start, value, core):
    refused = start(value, core)
    assert refused.returncode == 1
    assert "toy.base" in refused.stderr.rpartition("StartupRefused")[2]
    remedy = refused.stderr.strip().rpartition("KV_PATCHES=")[2]
    assert json.loads(start(remedy, core).stdout)[0] == ["alone"]


def test_a_catalogue_refuses_a_need_that_it_does_not_hold():
    first, *others = CATALOGUE.patches
    with pytest.raises(ValueError, match=r"needs toy\.absent, which is not in the catalogue"):
        Catalogue((replace(first, needs=("toy.absent",)), *others))
