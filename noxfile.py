"""The sessions behind the Makefile. Their environments come from tools/environments.py."""

import functools
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from kv_patches.catalogue import CATALOGUE
from tools import bench_report, manual, support
from tools.connectors import set_up_ucm
from tools.environments import (
    CACHE,
    ROOT,
    TESTED_ALWAYS,
    download_trained_model,
    environment_name,
    set_up,
    set_up_dynamo,
    set_up_lmcache,
    set_up_prometheus,
)
from tools.progress import Progress

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test"]

LOOPBACK = "tools/loopback"
DEVICE = os.environ.get("DEVICE", "cpu").strip().lower()
VLLM, ASCEND, OMNI, NEWEST, STABLE_ASCEND = TESTED_ALWAYS
STANDALONE = "tests/e2e/omni_standalone"
QWEN3_OMNI = f"{STANDALONE}/test_qwen3_omni.py"
OMNI_SERVERS = ["tests/e2e/omni_connectors", STANDALONE]
ASCEND_SERVERS = ["tests/e2e/dcp"]
ASCEND_PAIRS = "tests/e2e/ascend"
PLATFORM, LAYOUTS, SHORT_RECOMPUTE = (
    f"{ASCEND_PAIRS}/test_{name}.py" for name in ("platform", "layouts", "short_recompute")
)
PRESSURE = "tests/e2e/test_memory_pressure.py"
# It waits for minutes, so only `make matrix` runs it.
BACKLOG = "tests/e2e/test_prefill_backlog.py"
NIXL_SERVERS = [
    f"tests/e2e/test_nixl_{name}.py"
    for name in ("pair", "unequal_tp", "stock_side", "push", "unequal_blocks")
]
STORE_BESIDE_NIXL = "tests/e2e/test_store_beside_nixl.py"
ODD_REQUESTS = "tests/e2e/test_odd_requests.py"
LMCACHE_SERVERS = ["tests/e2e/test_lmcache.py", "tests/e2e/test_cache_identity.py"]
RAY = "tests/e2e/test_ray.py"
CHECKSUM = "tests/e2e/test_checksum.py"
DYNAMO = "tests/e2e/test_dynamo.py"
DASHBOARD = "tests/e2e/test_dashboard.py"
STAND_INS, STALLED_WRITE = "tests/e2e/test_stand_in_images.py", "tests/e2e/test_stalled_write.py"
EVERY_CONNECTOR, ROUTERS = "tests/ut/every_connector", "tests/ut/routers"
ONLY_IN_MATRIX = [
    CHECKSUM,
    BACKLOG,
    DASHBOARD,
    DYNAMO,
    *LMCACHE_SERVERS,
    ODD_REQUESTS,
    RAY,
    STORE_BESIDE_NIXL,
    *NIXL_SERVERS[1:],
]
NAN_LOGITS = "tests/ut/scheduler/test_nan_logits.py"
SCHEDULER = ["tests/ut/scheduler", "tests/ut/simulation"]
ASCEND_CONNECTORS = [
    str(path)
    for kind in ("ascend", "expected", "multi")
    for path in sorted(Path("tests/ut/connectors").glob(f"test_{kind}_*.py"))
]
# The unit tests that run engine classes, by the kind of environment. Each list is one process.
UNIT = {
    "vllm": [
        [
            *SCHEDULER,
            "tests/ut/worker",
            "tests/ut/connectors",
            "tests/ut/nixl",
            "tests/ut/checksum",
            "tests/ut/dcp/test_mooncake_pairing.py",
            EVERY_CONNECTOR,
        ]
    ],
    "ascend": [
        [
            *SCHEDULER,
            f"--ignore={NAN_LOGITS}",
            "tests/ut/worker",
            *ASCEND_CONNECTORS,
            "tests/ut/dcp",
            "tests/ut/checksum/test_dcp.py",
            ROUTERS,
        ],
        [EVERY_CONNECTOR, "tests/ut/handoff/test_layerwise_samples.py"],
        # These need vllm-ascend's platform patches, which must land before vLLM builds an engine core.
        [
            "tests/ut/connectors/test_nan_saves.py",
            "tests/ut/connectors/test_stores.py",
            "tests/ut/connectors/test_one_wrapper.py",
            "tests/ut/connectors/test_store_layers.py",
        ],
        [NAN_LOGITS],
    ],
    "omni": [[*SCHEDULER, "tests/ut/omni"]],
}
UNIT_SUITES = [
    ("lint", ["tests/install", "tests/tools"]),
    (VLLM, ["tests/ut"]),
    *((ASCEND, paths) for paths in UNIT["ascend"]),
    (ASCEND, ["tests/ut/ascend_schedulers/test_decode_only.py"]),
    # Its Mooncake connector has another receiving thread, with rules of its own.
    (STABLE_ASCEND, ["-m", "not slow", "tests/ut/dcp"]),
    *((NEWEST, [*paths, "--ignore=tests/ut/nixl/test_schedules.py"]) for paths in UNIT["vllm"]),
    *((OMNI, paths) for paths in UNIT["omni"]),
]
SERVER_SUITES = [
    (ASCEND, ASCEND_SERVERS),
    (ASCEND, [LAYOUTS, "-k", "gqa1-tp2-tp2dcp2"]),
    (
        VLLM,
        [
            "tests/e2e",
            *(f"--ignore={path}" for path in (*OMNI_SERVERS, *ASCEND_SERVERS, ASCEND_PAIRS, *ONLY_IN_MATRIX)),
        ],
    ),
    (NEWEST, [PRESSURE]),
    (OMNI, [*OMNI_SERVERS, f"--ignore={QWEN3_OMNI}"]),
]
MATRIX_SERVERS = {name: [PRESSURE, BACKLOG] for name in ("vllm-0.18.0", "vllm-0.23.0", VLLM, NEWEST)}
MATRIX_SERVERS |= {name: [*MATRIX_SERVERS[name], *NIXL_SERVERS, ODD_REQUESTS] for name in (VLLM, NEWEST)}
MATRIX_SERVERS |= {name: [STANDALONE] for name in ("omni-0.28.0", "omni-0.30.0", "omni-0.32.0rc1")}
MATRIX_SERVERS[OMNI] = [QWEN3_OMNI]
MATRIX_SERVERS[VLLM] += [STORE_BESIDE_NIXL, RAY]
MATRIX_SERVERS["vllm-0.23.0"] += NIXL_SERVERS[:1]
for each in ("vllm-0.18.0", "vllm-0.23.0", NEWEST):
    MATRIX_SERVERS[each] += ["tests/ut/handoff", ROUTERS]
MATRIX_SERVERS[NEWEST] += [STAND_INS, STALLED_WRITE]
MATRIX_SERVERS |= {
    name: [*ASCEND_SERVERS, "tests/ut/ascend_schedulers"] for name in ("ascend-0.18.0", "ascend-0.23.0.post1")
}
MATRIX_SERVERS["ascend-0.27.1rc1"] = ["tests/ut/ascend_schedulers/test_pipeline.py"]
MATRIX_SERVERS[ASCEND] = [f"{ASCEND_PAIRS}/test_{name}.py" for name in ("faults", "store")]
MATRIX_SERVERS["ascend-0.35.0rc1"] = [f"{ASCEND_PAIRS}/test_faults.py"]
# They are a process of their own, so that `-k` can choose the models and layouts that a release runs.
MATRIX_LAYOUTS = {
    STABLE_ASCEND: [PLATFORM, LAYOUTS, "-k", "gqa-tp1 or (patched and gqa1-tp2-tp2dcp2)"],
    "ascend-0.23.0.post1": [PLATFORM, LAYOUTS, SHORT_RECOMPUTE, "-k", "not test_layouts or gqa1 or gqa-tp2"],
    ASCEND: [PLATFORM, LAYOUTS, SHORT_RECOMPUTE, f"{ASCEND_PAIRS}/test_checksum.py"],
    "ascend-0.27.1rc1": [PLATFORM, SHORT_RECOMPUTE, "-k", "not test_platform or mla"],
    "ascend-0.35.0rc1": [PLATFORM, "-k", "gqa-tp1 or gqa-tp2"],
}
# The tests that need a package which stays out of the engine's environment, and what installs it.
WITH_PACKAGE = {
    VLLM: [
        (set_up_lmcache, LMCACHE_SERVERS),
        (set_up_lmcache, [EVERY_CONNECTOR]),
        (set_up_dynamo, [DYNAMO]),
        (set_up_prometheus, [DASHBOARD]),
        (download_trained_model, [CHECKSUM]),
    ],
    ASCEND: [(set_up_ucm, [EVERY_CONNECTOR])],
}
BENCHMARKS = [
    (VLLM, "scheduler_step"),
    (VLLM, "caches"),
    (VLLM, "start_up"),
    (VLLM, "explain_log"),
    (VLLM, "aggregation"),
    (VLLM, "hand_off_check"),
    (VLLM, "starved_pair"),
    (VLLM, "healthy_pair"),
    (VLLM, "slow_loads"),
    (VLLM, "checksum"),
    (ASCEND, "dcp_planning"),
    (OMNI, "omni_transfer"),
    (OMNI, "omni_stages"),
]


def python(name: str) -> str:
    return str(set_up(name) / "bin/python")


@nox.session
def lint(session: nox.Session) -> None:
    for command in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        session.run(sys.executable, "-m", *command)


def pytest(folder: Path, arguments: list[str], **variables: str) -> list[str]:
    """Prints its output in one piece, as another job may run beside it. Returns what failed."""
    # Installing needs the package index.
    isolation = [] if folder.name == "lint" else [LOOPBACK]
    command = [*isolation, f"{folder}/bin/python", "-m", "pytest", "-q", f"--device={DEVICE}", *arguments]
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        env=os.environ | variables,
    )
    title = f"{folder.name}: pytest {shlex.join(arguments)}"
    print(f"== {title}\n{done.stdout}", flush=True)
    return [f"{title} failed"] if done.returncode else []


def problems(name: str, report: support.Report) -> list[str]:
    return [f"{name}: {problem}" for problem in support.problems(report)]


@nox.session
def test(session: nox.Session) -> None:
    """Two jobs run at a time. The servers are one job, so that they never compete with each other."""
    folders = {name: set_up(name) for name in ("lint", *TESTED_ALWAYS)}

    def servers() -> list[str]:
        return [failure for name, arguments in SERVER_SUITES for failure in pytest(folders[name], arguments)]

    def verify(name: str) -> list[str]:
        """vLLM's other patches are the same under a plugin, so those are left to vLLM's environment."""
        engine, _ = support.ENVIRONMENTS[name]
        names = (each.name for each in CATALOGUE.patches if each.engine is engine or each.area == "scheduler")
        return problems(name, support.verify(folders[name], *names))

    with ThreadPoolExecutor(2) as lanes:
        jobs = [
            lanes.submit(servers),
            *(lanes.submit(pytest, folders[name], arguments) for name, arguments in UNIT_SUITES),
            *(lanes.submit(verify, name) for name in TESTED_ALWAYS),
        ]
    if failures := [failure for job in jobs for failure in job.result()]:
        session.error("\n".join(failures))


def matrix_steps(name: str, patches: list[str]) -> dict[str, Callable[[], list[str]]]:
    """By title. None of them sets up an environment before it runs."""
    folder = functools.cache(lambda: set_up(name))

    def verify() -> list[str]:
        support.record(name, report := support.verify(folder(), *patches))
        return problems(name, report)

    def tests(arguments: list[str], install: Callable[[Path], Path] | None) -> list[str]:
        return pytest(folder(), arguments, **{"PYTHONPATH": str(install(folder()))} if install else {})

    quick = (["-m", "not slow", "--all-selections", *paths] for paths in UNIT[name.partition("-")[0]])
    servers = (suites[name] for suites in (MATRIX_SERVERS, MATRIX_LAYOUTS) if name in suites)
    suites = [*((None, each) for each in (*quick, *servers)), *WITH_PACKAGE.get(name, ())]
    return {shlex.join(["verify", *patches]): verify} | {
        f"suite {number}, {arguments[-1]}": functools.partial(tests, arguments, install)
        for number, (install, arguments) in enumerate(() if patches else suites, 1)
    }


@nox.session
def matrix(session: nox.Session) -> None:
    """`verify`, the quick unit tests and any server tests of each release. It writes docs/support.md."""
    wanted, patches = (os.environ.get(name, "").replace(",", " ").split() for name in ("RELEASE", "PATCHES"))
    progress = Progress(ROOT, CACHE / "matrix" / DEVICE)
    failures = [
        failure
        for name in (map(environment_name, wanted) if wanted else support.ENVIRONMENTS)
        for title, step in matrix_steps(name, patches).items()
        for failure in progress.run(f"{name}: {title}", step)
    ]
    if failures:
        session.error("\n".join(failures))
    if not (wanted or patches):
        session.run(sys.executable, "-m", "tools.survey", "--record")
    progress.file.unlink()


@nox.session
def upstream(session: nox.Session) -> None:
    for name in (VLLM, ASCEND, "omni-0.18.0"):
        session.run(python(name), "-m", "tests.upstream.compare", "--fetch")
        session.run(LOOPBACK, python(name), "-m", "tests.upstream.compare")


@nox.session
def bench(session: nox.Session) -> None:
    outputs = {}
    peer = {"VLLM_WITH_UPSTREAM_FIX": str(set_up("vllm-0.27.1") / "bin/vllm")}
    for name, benchmark in BENCHMARKS:
        command = (LOOPBACK, python(name), "-m", f"benchmarks.{benchmark}")
        outputs[benchmark] = str(session.run(*command, env=peer, silent=True, stderr=None))
        print(outputs[benchmark])
    if missed := bench_report.write(outputs):
        session.error("missed: " + "; ".join(missed))


@nox.session
def docs(session: nox.Session) -> None:
    for page, text in manual.pages().items():
        page.write_text(text, encoding="utf-8")
        session.log(f"wrote {page}")
