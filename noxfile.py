"""The sessions behind the Makefile. Their environments come from tools/environments.py."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from tools import bench_report, manual, support
from tools.environments import TESTED_ALWAYS, environment_name, set_up

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "test"]

LOOPBACK = "tools/loopback"
VLLM, ASCEND, OMNI, NEWEST = TESTED_ALWAYS
OMNI_SERVERS = ["tests/e2e/omni_connectors", "tests/e2e/omni_standalone"]
ASCEND_SERVERS = ["tests/e2e/dcp"]
# The unit tests that run engine classes, by the kind of environment.
UNIT = {
    "vllm": [
        "tests/ut/scheduler",
        "tests/ut/worker",
        "tests/ut/connectors",
        "tests/ut/dcp/test_mooncake_pairing.py",
    ],
    "ascend": ["tests/ut/scheduler", "tests/ut/worker", "tests/ut/connectors", "tests/ut/dcp"],
    "omni": ["tests/ut/scheduler", "tests/ut/omni"],
}
UNIT_SUITES = [
    ("lint", ["tests/install", "tests/tools"]),
    (VLLM, ["tests/ut"]),
    (ASCEND, UNIT["ascend"]),
    (NEWEST, UNIT["vllm"]),
    (OMNI, UNIT["omni"]),
]
SERVER_SUITES = [
    (ASCEND, ASCEND_SERVERS),
    (VLLM, ["tests/e2e", *(f"--ignore={path}" for path in OMNI_SERVERS + ASCEND_SERVERS)]),
    (OMNI, OMNI_SERVERS),
]
BENCHMARKS = [
    (VLLM, "scheduler_step"),
    (VLLM, "start_up"),
    (VLLM, "aggregation"),
    (VLLM, "starved_pair"),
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


@nox.session
def test(session: nox.Session) -> None:
    """The unit tests run beside the end-to-end ones, and `verify` after them."""
    folders = {name: set_up(name) for name in ("lint", *TESTED_ALWAYS)}
    device = os.environ.get("DEVICE", "cpu").strip().lower()

    def run(suites: list[tuple[str, list[str]]]) -> list[str]:
        failures = []
        for name, paths in suites:
            # Installing needs the package index.
            isolation = [] if name == "lint" else [LOOPBACK]
            command = [
                *isolation,
                f"{folders[name]}/bin/python",
                "-m",
                "pytest",
                "-q",
                f"--device={device}",
                *paths,
            ]
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
            )
            print(f"== {name}: {' '.join(paths)}\n{done.stdout}", flush=True)
            if done.returncode:
                failures.append(f"{name}: {paths[0]} and the rest of its suite did not all pass")
        return failures

    with ThreadPoolExecutor() as lanes:
        failures = [failure for lane in lanes.map(run, (UNIT_SUITES, SERVER_SUITES)) for failure in lane]
    for name in TESTED_ALWAYS:
        failures += [f"{name}: {problem}" for problem in support.problems(support.verify(folders[name]))]
    if failures:
        session.error("\n".join(failures))


@nox.session
def matrix(session: nox.Session) -> None:
    """`verify` and the quick unit tests on each release, one at a time. It writes docs/support.md."""
    wanted = os.environ.get("RELEASE", "").replace(",", " ").split()
    failures = []
    for name in map(environment_name, wanted) if wanted else support.ENVIRONMENTS:
        report = support.verify(set_up(name))
        problems = support.problems(report)
        try:
            session.run(
                LOOPBACK, python(name), "-m", "pytest", "-q", "-m", "not slow", *UNIT[name.partition("-")[0]]
            )
        except nox.command.CommandFailed:
            problems.append("the unit tests failed")
        failures += [f"{name}: {problem}" for problem in problems]
        if not problems:
            support.record(name, report)
    if failures:
        session.error("\n".join(failures))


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
