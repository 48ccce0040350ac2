"""The package as a user gets it: built from a git URL or a wheel, and used outside the checkout."""

import email
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.ut.builds import ROOT
from tests.ut.cli.toy_pair import toy_server
from tools.environments import uv


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.check_output(command, text=True).strip()


def version_at_head(repository):
    return f"0.2.0+g{git(repository, 'rev-parse', 'HEAD')[:12]}"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for name in ("kv_patches", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for arguments in (["init"], ["add", "."], ["commit", "--message", "test"]):
        git(folder, *arguments)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


def metadata_of(wheel):
    archive = zipfile.ZipFile(wheel)
    [name] = (name for name in archive.namelist() if name.endswith("/METADATA"))
    return email.message_from_bytes(archive.read(name))


def requirements(wheel):
    return [line for line in metadata_of(wheel).get_all("Requires-Dist") if "extra" not in line]


def test_the_runtime_and_the_commands_work_with_the_lowest_version_of_each_dependency(wheel, tmp_path):
    lowest = [line.replace(">=", "==") for line in requirements(wheel)]
    uv("pip", "install", "--python", sys.executable, "--target", tmp_path, *lowest)
    command = [sys.executable, "-m", "pytest", "-q", "tests/ut/runtime", "tests/ut/cli"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


def test_the_wheel_has_every_module_and_nothing_else_and_asks_for_no_engine(wheel):
    archive = zipfile.ZipFile(wheel)
    modules = {name for name in archive.namelist() if name.endswith(".py")}
    assert modules == {str(file.relative_to(ROOT)) for file in (ROOT / "kv_patches").rglob("*.py")}
    metadata = metadata_of(wheel)
    required = [line.partition(">")[0] for line in requirements(wheel)]
    assert metadata["License-Expression"] == "Apache-2.0"
    assert required == ["wrapt", "packaging", "rich"]
    assert set(metadata.get_all("Provides-Extra")) == {"vllm", "mooncake", "ascend", "omni", "test"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_every_command_runs_with_no_engine_and_the_version_names_the_commit(
    origin, wheel, repository, tmp_path
):
    uv("venv", tmp_path / "venv")
    uv(
        "pip",
        "install",
        "--python",
        tmp_path / "venv",
        wheel if origin == "wheel" else f"git+{repository.as_uri()}",
    )

    def run(*arguments, **env):
        command = [tmp_path / "venv/bin/kv-patches", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    for done, code in ((run("status"), 0), (run("status", KV_PATCHES="1"), 1), (run("verify"), 1)):
        assert done.returncode == code
        assert done.stdout.startswith("No engine is installed")
    assert set(json.loads(run("status", "--json").stdout)["engines"].values()) == {None}
    assert json.loads(run("status", "--json").stdout)["version"] == version_at_head(repository)
    assert run("--version").stdout == f"kv-patches {version_at_head(repository)}\n"
    assert run("plan", "--prefill", "tp=2", "--decode", "tp=2").returncode == 0
    (tmp_path / "log").write_text("assert request.num_output_placeholders >= 0")
    assert "scheduler.stale-output" in run("explain", "log").stdout
    with toy_server() as prefill, toy_server() as decode:
        assert "The pair is sound" in run("probe", "--prefill", prefill.url, "--decode", decode.url).stdout


def test_a_tree_with_no_history_has_the_plain_release_even_inside_another_repository(tmp_path):
    git(tmp_path, "init")
    git(tmp_path, "commit", "--allow-empty", "--message", "another project")
    tree = tmp_path / "vendored"
    tree.mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree)
    uv("build", "--wheel", "--out-dir", tmp_path, tree)
    assert [file.name for file in tmp_path.glob("*.whl")] == ["kv_patches-0.2.0-py3-none-any.whl"]
