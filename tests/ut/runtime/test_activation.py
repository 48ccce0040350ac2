"""The plugin in fresh processes: on a toy engine, and on the installed one."""

import importlib.util
import json
import re
import textwrap

import pytest

from kv_patches.listing import HOMES
from kv_patches.runtime.engines import ENGINES, VLLM
from tests.ut.builds import edited_vllm, python, set_version, toy_build

TOY_PLUGIN = """
    import logging, sys, wrapt
    from kv_patches.runtime import VLLM, Hook, Patch, own_class
    from kv_patches.runtime.activation import activate, states
    from kv_patches.runtime.selection import Catalogue

    logging.basicConfig(level="DEBUG")

    def apply(module):
        core = own_class(module, "Core")
        wrapt.wrap_function_wrapper(core, "step", lambda f, _, a, k: f(*a, **k) + ["ours"])

    def load(apply=apply):
        hook = Hook("vllm.core", apply, ("Core.step()",))
        activate(Catalogue((Patch("toy.fault", "", (), VLLM, "", (), {}, (hook,)),)), "1")

    def other_plugin():
        from vllm import core
        class Derived(core.Core):
            def step(self):
                return super().step() + ["theirs"]
        core.Core = Derived
"""
SCHEDULER = "v1/core/sched/scheduler.py"


@pytest.fixture
def toy(tmp_path):
    toy_build(tmp_path, core="class Core:\n def step(self): return []")
    return lambda script: python("-c", textwrap.dedent(TOY_PLUGIN) + textwrap.dedent(script), path=[tmp_path])


def test_a_patch_is_pending_until_its_module_is_imported_and_then_logged(toy):
    done = toy("""
        load()
        print(states()["toy.fault"].value, "vllm" in sys.modules)
        from vllm.core import Core
        print(states()["toy.fault"].value, Core().step())
    """)
    assert done.stdout.splitlines() == ["pending False", "applied ['ours']"]
    assert "DEBUG:vllm.kv_patches:kv-patches: applied toy.fault to vllm.core (untested on" in done.stderr


@pytest.mark.parametrize(
    ("version", "warnings"), [("99.0.0", 1), (f"{VLLM.releases[-1]}+cu129", 0), ("0.26.1", 0), ("vendor", 0)]
)
def test_a_release_newer_than_the_matrix_gets_one_warning_for_all_that_run(tmp_path, version, warnings):
    toy_build(tmp_path, version, core="fix_of_c = 1")
    script = """
        from kv_patches.runtime import defines
        hooks = (Hook("vllm.core", print, ()),)
        signs = {name: {"fixed": defines(f"vllm.core:fix_of_{name}")} for name in "abcd"}
        patches = [Patch(f"toy.{name}", "", (), VLLM, "", (), signs[name], hooks) for name in signs]
        activate(Catalogue(patches), "all,-toy.d")
    """
    log = python("-c", textwrap.dedent(TOY_PLUGIN) + textwrap.dedent(script), path=[tmp_path]).stderr
    assert "needs 2 of 4 patches" in log
    lines = [line for line in log.splitlines() if line.startswith("WARNING")]
    assert len(lines) == warnings
    assert all("vllm 99.0.0" in line and "untested: toy.a, toy.b. " in line for line in lines)


@pytest.mark.parametrize("order", ["load(); other_plugin(); load()", "other_plugin(); load(); load()"])
def test_it_applies_once_beside_another_plugin_in_either_order(toy, order):
    assert toy(f"{order}; import vllm.core; print(vllm.core.Core().step())").stdout == "['ours', 'theirs']\n"


def test_a_seam_that_another_plugin_removed_stops_start_up(toy):
    done = toy("import vllm.core; del vllm.core.Core.step; load()")
    assert "Core.step() is missing" in done.stderr
    assert "KV_PATCHES=all,-toy.fault" in done.stderr


def test_a_hook_that_fails_cannot_pass_for_a_missing_optional_module(toy):
    done = toy("""
        load(lambda module: __import__("absent"))
        try:
            import vllm.core
        except ImportError:
            pass
    """)
    assert "StartupRefused: toy.fault is incompatible" in done.stderr


IMPORTED_BY_REGISTER = """
import json, sys
before = set(sys.modules)
import kv_patches
kv_patches.register()
print(json.dumps(sorted(set(sys.modules) - before)))
"""


def test_off_it_imports_only_its_entry_module():
    assert json.loads(python("-c", IMPORTED_BY_REGISTER).stdout) == ["kv_patches"]


def test_on_it_imports_no_engine_and_no_heavy_library():
    imported = json.loads(python("-c", IMPORTED_BY_REGISTER, KV_PATCHES="1").stdout)
    assert "kv_patches.listing" in imported
    heavy = {"vllm", "vllm_ascend", "vllm_omni", "torch", "numpy", "pydantic", "rich", "prometheus_client"}
    assert not heavy & {name.partition(".")[0] for name in imported}


def test_it_imports_no_patch_of_an_absent_engine_and_still_knows_their_names(tmp_path):
    if any(map(importlib.util.find_spec, ("vllm_ascend", "vllm_omni"))):
        pytest.skip("a plugin's engine is installed")
    toy_build(tmp_path)
    value = "-scheduler,-worker,-dcp,-omni.shm-read,dcp.tp-mapping"
    imported = json.loads(python("-c", IMPORTED_BY_REGISTER, path=[tmp_path], KV_PATCHES=value).stdout)
    homes = {engine: set() for engine in ENGINES}
    for engine, home in HOMES.values():
        homes[engine].add(f"kv_patches.{home.partition(':')[0]}")
    assert set().union(*homes.values()).intersection(imported) == homes[VLLM]
    assert [name for name in imported if re.search(r"\.(omni|ascend_\w+)\.", name)] == []


def test_a_misspelt_name_stops_start_up():
    done = python("-c", IMPORTED_BY_REGISTER, KV_PATCHES="schedular")
    assert done.returncode == 1
    assert "Did you mean 'scheduler'?" in done.stderr


@pytest.mark.patch("scheduler.stale-output")
def test_a_moved_seam_of_the_real_engine_stops_start_up_and_the_remedy_works(tmp_path):
    edited_vllm(tmp_path, SCHEDULER, "_try_promote_blocked_waiting_request", "_promote")
    set_version(tmp_path, "0.1.dev1+gabc")
    refused = python("-c", IMPORTED_BY_REGISTER, path=[tmp_path], KV_PATCHES="scheduler").stderr
    assert "scheduler.stale-output is incompatible: on vllm 0.1.dev1+gabc" in refused
    assert "_try_promote_blocked_waiting_request(request) is missing" in refused
    remedy = refused.strip().rpartition("KV_PATCHES=")[2]
    assert remedy == "scheduler,-scheduler.stale-output"
    assert python("-c", IMPORTED_BY_REGISTER, path=[tmp_path], KV_PATCHES=remedy).returncode == 0


@pytest.mark.patch("scheduler.reused-id")
def test_ray_actors_are_given_the_variable():
    from vllm.ray.ray_env import get_env_vars_to_copy

    assert {"KV_PATCHES", "KV_PATCHES_BOARD", "KV_PATCHES_CHECKED"} <= set(get_env_vars_to_copy())


def test_a_line_waits_for_an_engine_that_sets_its_log_up_late(tmp_path):
    late = """
        import logging
        _last_configured_logging_config = None
        def _configure_vllm_root_logger():
            logging.basicConfig(level="INFO")
    """
    toy_build(tmp_path, logger=late)
    script = "import vllm.logger as log; from kv_patches.runtime.log import announce; announce('100% on')"
    assert (
        python("-c", f"{script}; log._configure_vllm_root_logger()", path=[tmp_path]).stderr.count("100% on")
        == 1
    )
