"""A server's later processes reuse the start-up check, but only where it would find the same."""

import json
import os
import shutil

import pytest

from kv_patches.runtime.reuse import VARIABLE
from tests.ut.builds import ROOT, python, toy_build

REPORT = """
import json, os, sys
from kv_patches.runtime import activation, reuse

parsed = []
sys.addaudithook(lambda event, args: event == "compile" and "/vllm" in str(args[1]) and parsed.append(1))
{activate}
found = [
    (each.state, each.reason, each.untested, each.needed_by, [(h.module, h.seams) for h in each.hooks])
    for each in activation._assessments.values()
]
checked = bool(parsed)
{then}
print(json.dumps(dict(checked=checked, found=found, landed=landed, value=os.environ[reuse.VARIABLE])))
"""
TOY = REPORT.format(
    activate="""
from kv_patches.runtime import VLLM, Hook, Patch, defines, release
from kv_patches.runtime.selection import Catalogue

landed = []

def hook(name, **more):
    return Hook("vllm.core", lambda module: landed.append(name), ("Core.step()",), **more)

def patch(name, *hooks, **more):
    fixed = defines(f"vllm.{name}_fix") | defines(f"vllm.base:{name}_fix") | release(VLLM, ">=0.27")
    return Patch(f"toy.{name}", "", (), VLLM, "", (), {"it has the fix": fixed}, hooks, **more)

patches = (
    patch("one", hook("never", when=defines("vllm.absent")), hook("one"), needs=("toy.two",)),
    patch("two", hook("two")),
    patch("three", hook("three"), unsupported={"no": defines("vllm.core")}, fallback=(hook("fallback"),)),
)
activation.activate(Catalogue(patches), os.environ["KV_PATCHES"])
""",
    then="import vllm.core",
)
REAL = REPORT.format(activate="import kv_patches; kv_patches.register()", then="landed = []")
BASE = "one_fix = 1\nclass Base:\n def step(self): pass"
CORE = "from .base import Base\nclass Core(Base): pass"
WITHOUT_FIX = BASE.replace("one_fix", "one_bug")


def start(folder, earlier=None, script=TOY, **variables):
    variables = {"KV_PATCHES": "all,-toy.two", VARIABLE: earlier["value"] if earlier else "", **variables}
    done = python("-B", "-c", script, path=[folder], **variables)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


def edit_unnoticeably(file, old, new):
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


@pytest.fixture
def first(tmp_path):
    toy_build(tmp_path, base=WITHOUT_FIX, core=CORE)
    report = start(tmp_path)
    assert (report["checked"], report["landed"]) == (True, ["one", "two", "fallback"])
    return report


def test_a_later_process_parses_nothing_and_lands_the_same(tmp_path, first):
    assert start(tmp_path, first) == first | {"checked": False}


def test_the_real_catalogue_is_checked_once_too(tmp_path):
    pytest.importorskip("vllm")
    first = start(tmp_path, script=REAL, KV_PATCHES="1")
    assert first["checked"]
    assert start(tmp_path, first, script=REAL, KV_PATCHES="1") == first | {"checked": False}


def test_another_node_with_the_same_files_reuses_it(tmp_path, first):
    (node := tmp_path / "node").mkdir()
    toy_build(node, base=WITHOUT_FIX, core=CORE)
    assert start(node, first) == first | {"checked": False}


def test_an_edit_that_keeps_the_size_and_time_of_a_base_class_file_is_seen(tmp_path, first):
    edit_unnoticeably(tmp_path / "vllm/base.py", "step", "stop")
    assert "on vllm 0.26.0, vllm.core:Core.step() is missing" in start(tmp_path, first)


def test_a_build_that_lacks_a_fix_which_the_first_had_is_patched(tmp_path):
    toy_build(tmp_path, base=BASE, core=CORE)
    fixed = start(tmp_path)
    assert fixed["landed"] == ["fallback"]
    edit_unnoticeably(tmp_path / "vllm/base.py", "one_fix", "one_bug")
    assert start(tmp_path, fixed)["landed"] == ["one", "two", "fallback"]


def test_a_file_that_was_not_there_is_seen(tmp_path, first):
    (tmp_path / "vllm/one_fix.py").touch()
    assert start(tmp_path, first)["landed"] == ["fallback"]


def test_another_version_is_checked_afresh(tmp_path, first):
    (node := tmp_path / "node").mkdir()
    toy_build(node, "0.27.0", base=WITHOUT_FIX, core=CORE)
    assert start(node, first)["landed"] == []


def test_another_selection_is_checked_afresh(tmp_path, first):
    assert start(tmp_path, first, KV_PATCHES="toy.two")["landed"] == ["two"]


def test_another_package_is_checked_afresh(tmp_path, first, monkeypatch):
    shutil.copytree(ROOT / "kv_patches", tmp_path / "kv_patches")
    monkeypatch.chdir(tmp_path)
    assert not start(tmp_path, first)["checked"]
    edit_unnoticeably(tmp_path / "kv_patches/runtime/signs.py", "Facts", "FACTS")
    assert start(tmp_path, first)["checked"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda value: value[:-20],
        lambda value: "é.é",
        lambda value: value.partition(".")[0] + ".eJyLjgUAARUAuQ==",
    ],
    ids=["cut short", "not ours", "another result"],
)
def test_a_damaged_value_leads_to_a_fresh_check(tmp_path, first, damage):
    assert start(tmp_path, {"value": damage(first["value"])}) == first
