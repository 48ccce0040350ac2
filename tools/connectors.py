"""The manual's table of every connector that the engines register.

`make matrix` reads their names from each published release, and keeps them in registered.json.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.version import Version

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime.connectors import CONNECTORS
from kv_patches.runtime.engines import ASCEND, ENGINES, OMNI, VLLM, Engine
from tools.environments import ROOT, uv

RECORD = ROOT / "tools/registered.json"
_REGISTRATION = re.compile(
    r'(?:(?:KV|Omni)ConnectorFactory\.register_connector|_register_with_class_name_alias)\(\s*"(\w+)"'
)
_HARNESS = "kv_patches/verify/harness"

REAL = {
    (VLLM, "NixlConnector"): "tests/e2e/test_nixl_pair.py",
    (VLLM, "NixlPullConnector"): "tests/e2e/test_nixl_pair.py",
    (VLLM, "NixlPushConnector"): "tests/e2e/test_nixl_push.py",
    (VLLM, "MooncakeConnector"): "tests/e2e/test_memory_pressure.py",
    (VLLM, "MooncakeStoreConnector"): "tests/e2e/test_mooncake_store.py",
    (VLLM, "LMCacheMPConnector"): "tests/e2e/test_lmcache.py",
    (VLLM, "MultiConnector"): "tests/e2e/test_store_beside_nixl.py",
    **{
        (ASCEND, f"Mooncake{name}"): "tests/e2e/ascend/test_faults.py"
        for name in ("ConnectorV1", "ConnectorV2", "LayerwiseConnector", "PullConnector", "PushConnector")
    },
    (ASCEND, "AscendStoreConnector"): "tests/e2e/ascend/test_store.py",
    (ASCEND, "MultiConnector"): "tests/e2e/ascend/test_store.py",
    (OMNI, "MooncakeTransferEngineConnector"): "tests/e2e/omni_connectors",
    (OMNI, "SharedMemoryConnector"): "tests/e2e/omni_standalone",
}
"""The tests that run it in the engine's own processes, with its real transport."""
SCRIPTED = {
    (VLLM, "OffloadingConnector"): f"{_HARNESS}/cache/offloading.py",
    (VLLM, "HF3FSKVConnector"): f"{_HARNESS}/cache/hf3fs.py",
    (VLLM, "SimpleCPUOffloadConnector"): f"{_HARNESS}/cache/simple_offload.py",
    (ASCEND, "MooncakeConnectorV1"): f"{_HARNESS}/dcp",
    (ASCEND, "MooncakeHybridConnector"): f"{_HARNESS}/reports/ascend_hybrid.py",
    (ASCEND, "MultiConnector"): "kv_patches/verify/worker/ascend_store_layerwise.py",
    (ASCEND, "AscendStoreConnector"): f"{_HARNESS}/stores/ascend.py",
    (ASCEND, "MooncakeConnectorStoreV1"): f"{_HARNESS}/stores/ascend.py",
    (ASCEND, "MooncakeLayerwiseConnector"): f"{_HARNESS}/handoff/layerwise.py",
    (OMNI, "MooncakeStoreConnector"): "tests/ut/omni/connectors/test_store.py",
}
"""What runs the connector's real code, with a device or a transport scripted."""
ROWS = "tests/ut/every_connector/table.py"
SCHEDULER_HALF = {
    VLLM: (
        *(
            "DecodeBenchConnector",
            "PrefillBenchConnector",
            "ExampleConnector",
            "ExampleHiddenStatesConnector",
        ),
        *("HF3FSKVConnector", "HiSparseConnector", "LMCacheConnectorV1", "LMCacheMPConnector"),
        *("MoRIIOConnector", "MooncakePullConnector", "NixlPushConnector", "P2pNcclConnector"),
        "UMBPStoreConnector",
    ),
    ASCEND: (
        *("HiSparseConnector", "LayerwisePoolConnector", "MultiConnector", "SfaRemoteD2HConnector"),
        *("MooncakeConnectorV1", "MooncakeConnectorV2", "MooncakeD2RHConnectorV1", "MooncakeHybridConnector"),
        *("MooncakeLayerwiseConnector", "MooncakePullConnector", "MooncakePushConnector", "UCMConnector"),
        *("OffloadingConnector", "PreemptOffloadConnector", "RecomputeCPUOffloadConnector"),
        "SimpleCPUOffloadConnector",
    ),
}
"""Those that have a row in `ROWS`."""
NOT_INSTALLABLE = {
    (VLLM, "FlexKVConnectorV1"): (
        "its scheduler half is in FlexKV, which is not on PyPI, and whose source needs `nvcc` for an "
        "extension that this half imports"
    ),
    (ASCEND, "LMCacheAscendConnector"): (
        "it imports LMCache-Ascend, which is not on PyPI, and whose source builds only with Huawei's CANN. "
        "Its class is vLLM's `LMCacheConnectorV1`, which has run without that package's changes"
    ),
}
_OF_V2 = "worker.ascend-parameters", "worker.window-hand-off"
_ONLY = {
    (VLLM, "NixlPushConnector"): {
        "worker.window-hand-off",
        *(f"worker.nixl-{name}" for name in ("parameters", "failures", "leases", "peers", "blocks")),
    },
    (VLLM, "MooncakePullConnector"): set(),
    (ASCEND, "MooncakePullConnector"): {*_OF_V2, "worker.ascend-leases"},
    (ASCEND, "MooncakePushConnector"): {*_OF_V2, "worker.ascend-layerwise-failures"},
}
"""The other patches of its family wrap classes that it does not use."""
UCM = "uc-manager-cuda-cu130==0.8.1"


def set_up_ucm(folder: Path) -> Path:
    """For PYTHONPATH. Its wheel is for Python 3.12, but the tests script every compiled part."""
    target = folder / "ucm"
    options = ("--python-version", "3.12", "--no-deps", "--no-build")
    uv("pip", "install", "--python", folder, *options, "--target", target, UCM)
    return target


def registered_in(package: Path) -> set[str]:
    files = (package / "distributed").rglob("*.py")
    return {name for file in files for name in _REGISTRATION.findall(file.read_text(encoding="utf-8"))}


def record(releases: dict[Engine, list[Version]], folder: Callable[[Engine, Version], Path]) -> None:
    """For each name, the first and the last release that has it."""
    found: dict[str, dict[str, list[str]]] = {engine.distribution: {} for engine in releases}
    for engine, versions in releases.items():
        for version in versions:
            for name in registered_in(folder(engine, version) / engine.package):
                found[engine.distribution].setdefault(name, [str(version)] * 2)[1] = str(version)
    RECORD.write_text(json.dumps(found, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def read() -> dict[tuple[Engine, str], list[str]]:
    found = json.loads(RECORD.read_text(encoding="utf-8"))
    return {(engine, name): span for engine in ENGINES for name, span in found[engine.distribution].items()}


def patches_of(engine: Engine, name: str) -> list[str]:
    """vllm-ascend registers its own connectors under some of vLLM's names. vllm-omni's have no relation."""
    family = [each for each in CONNECTORS if name in each.names and (each.engine is OMNI) == (engine is OMNI)]
    names = {name, *(each.name for each in family if each.engine in (engine, VLLM))}
    return [
        patch.name
        for patch in CATALOGUE.patches
        if not names.isdisjoint(patch.connectors) and (patch.engine is OMNI) == (engine is OMNI)
        if patch.name in _ONLY.get((engine, name), {patch.name})
    ]


def has_run(engine: Engine, name: str) -> str:
    runs = {"for real": REAL.get((engine, name)), "scripted": SCRIPTED.get((engine, name))}
    runs["scheduler half"] = ROWS if name in SCHEDULER_HALF.get(engine, ()) else None
    if links := [f"[{word}](../{path})" for word, path in runs.items() if path]:
        return ", ".join(links)
    return "not at all" if engine is OMNI else f"not at all: {NOT_INSTALLABLE[engine, name]}"


def table(link: Callable[[str], str]) -> Iterator[str]:
    yield "The patches that name no connector, such as the scheduler's, concern all but vllm-omni's.\n"
    yield "- *For real*: in the engine's own processes, with the real transport over TCP or shared memory."
    yield "- *Scripted*: its real code ran, with a device or a transport scripted."
    yield (
        "- *Scheduler half*: that half is real, on the real engine core, in [seeded schedules]"
        "(every-connector.md) that starve, abort and fail, stock beside patched. Its worker half is scripted."
    )
    yield "- Nothing has run on a GPU or an NPU.\n"
    yield "| Connector | Registered by | Its own patches | Has run |\n| --- | --- | --- | --- |"
    for (engine, name), (first, last) in read().items():
        span = first if first == last else f"{first} to {last}"
        patches = ", ".join(map(link, patches_of(engine, name))) or "none"
        yield f"| `{name}` | {engine.distribution} {span} | {patches} | {has_run(engine, name)} |"
