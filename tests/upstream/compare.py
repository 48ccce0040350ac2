"""Runs the engine's own scheduler and KV-connector tests with patches off and on, and compares.

    tools/loopback ENVIRONMENT/bin/python -m tests.upstream.compare [PYTEST ARGUMENTS]

The tests come from the installed release's source distribution, which `--fetch` downloads first,
together with the packages that they need. Those that need an accelerator or a real model fail or
skip both ways. It exits 1 if any test that passes with patches off does not pass with them on, unless
`differences.py` says which patch differs and why, and the test passes with that patch left out.
"""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from kv_patches.catalogue import CATALOGUE
from tests.e2e import tiny_model
from tests.e2e.server import environment
from tests.upstream.differences import DIFFERENCES
from tools.environments import ROOT, sources, uv

ENGINE = next(
    name for name in ("vllm-ascend", "vllm-omni", "vllm") if importlib.util.find_spec(name.replace("-", "_"))
)
SUITES = {
    "vllm": [
        "tests/v1/core",
        "tests/v1/kv_connector/unit",
        "tests/v1/streaming_input/test_scheduler_streaming.py",
    ],
    "vllm-ascend": [
        "tests/ut/core",
        "tests/ut/kv_offload",
        "tests/ut/distributed/kv_transfer",
        "tests/ut/distributed/mooncake",
        "tests/ut/patch/platform/test_kv_delivery_preemption.py",
        "tests/ut/patch/platform/test_patch_balance_schedule.py",
        "tests/ut/patch/platform/test_patch_pp_mtp.py",
    ],
    "vllm-omni": ["tests/distributed/omni_connectors"],
}
# Without these, vllm-omni's Mooncake tests look for this host's address and its RDMA cards.
LOOPBACK_ONLY = {"RDMA_TEST_HOST": "127.0.0.1", "RDMA_DEVICE_NAME": "none"}
# They read these from the source tree.
STAGE_CONFIGS = "vllm_omni/model_executor/stage_configs"
# The tests read only the configs of these. A folder of that name is taken before the hub is asked.
MODELS = ("facebook/opt-125m", "Qwen/Qwen3-0.6B")


def outcomes(folder, paths, patches):
    report = folder / "report.xml"
    report.unlink(missing_ok=True)
    plugins = "kv_patches" if ENGINE == "vllm-ascend" else "kv_patches,torch_cpu_platform"
    # A copy of the plugin, since the engine's `tests` package hides this one.
    shutil.copy(Path(__file__).with_name("plugin.py"), folder / "upstream_plugin.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=native", "-p", "upstream_plugin", "--timeout=60"]
    # That test starts Ray, which looks for a cloud's metadata service.
    command += ["-k", "not test_abort_timeout_on_prefiller"]
    command += ["--continue-on-collection-errors", f"--junitxml={report}", *paths]
    path = os.pathsep.join([str(folder), str(ROOT)])
    env = environment(KV_PATCHES=patches, VLLM_PLUGINS=plugins, PYTHONPATH=path, **LOOPBACK_ONLY)
    subprocess.run(command, cwd=folder, env=env, capture_output=True, check=False)
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        name = f"{case.get('classname')}::{case.get('name')}"
        found[name] = ("passed", "") if problem is None else (problem.tag, problem.text or "")
    return found


def explained(folder, paths, broken):
    """For each known difference, those of its tests that pass without its patch."""
    known = {each: [name for name in broken if re.search(each.tests, name)] for each in DIFFERENCES}
    known = {each: names for each, names in known.items() if names}
    if not known:
        return {}
    wanted = {name.partition("::")[2].partition("[")[0] for names in known.values() for name in names}
    left_out = {patch for each in known for patch in each.patches}
    # A rule still runs while another patch needs it.
    while more := {each.name for each in CATALOGUE.patches if left_out & set(each.needs)} - left_out:
        left_out |= more
    selection = ",".join(["all", *(f"-{patch}" for patch in left_out)])
    without = outcomes(folder, [*paths, "-k", " or ".join(wanted)], selection)
    return {
        each: [n for n in names if without.get(n, ("absent",))[0] == "passed"]
        for each, names in known.items()
    }


def main(arguments):
    release = importlib.metadata.version(ENGINE)
    tree = sources(ENGINE, release)
    if arguments == ["--fetch"]:
        uv("pip", "install", "--python", sys.prefix, "pytest-asyncio", "pytest-timeout", "tblib")
        return 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(tree / "tests", folder / "tests", symlinks=True)
        if ENGINE == "vllm-omni":
            shutil.copytree(tree / STAGE_CONFIGS, folder / STAGE_CONFIGS)
        for model in MODELS:
            tiny_model.write(folder / model)
        paths = arguments or [path for path in SUITES[ENGINE] if (folder / path).exists()]
        off, on = (outcomes(folder, paths, patches) for patches in "01")
        broken = [name for name in off if off[name][0] == "passed" != on.get(name, ("absent",))[0]]
        differences = explained(folder, paths, broken)
    for label, found in (("off", off), ("on", on)):
        print(f"{ENGINE} {release}, patches {label}: {dict(Counter(result for result, _ in found.values()))}")
    causes = Counter(
        text.strip().rpartition("\n")[2][:100] for result, text in off.values() if result != "passed"
    )
    for cause, count in causes.most_common(8):
        print(f"  {count} do not pass on stock here: {cause}")
    for each, names in differences.items():
        print(f"  {len(names)} differ by {', '.join(each.patches)}: {each.reason}")
        broken = [name for name in broken if name not in names]
    for name in broken:
        print(f"\nPasses only with patches off: {name}\n{on.get(name, ('', 'not collected'))[1][-1200:]}")
    return 1 if broken or not any(result == "passed" for result, _ in off.values()) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
