"""Engine builds for tests: a toy one written from text, and edited copies of the installed one."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from kv_patches.runtime import VLLM
from kv_patches.runtime.build import Build
from kv_patches.runtime.source import Source
from tools.environments import declare_version

ROOT = Path(__file__).parents[2]


def toy_build(folder, version="0.26.0", **modules):
    """A package named vllm whose modules are given as text."""
    package = folder / "vllm"
    package.mkdir(exist_ok=True)
    for name, text in {"__init__": "", **modules}.items():
        (package / f"{name}.py").write_text(textwrap.dedent(text))
    set_version(folder, version)
    return Build({VLLM: version}, Source({"vllm": package}))


def set_version(folder, version):
    declare_version(folder, "vllm", version)


def edited_vllm(folder, file=None, old=None, new=None):
    """The installed vllm, as links, with one file's text changed, or with that file gone."""
    installed = Path(importlib.util.find_spec("vllm").origin).parent
    shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)
    if file:
        text = (installed / file).read_text()
        (folder / "vllm" / file).unlink()
        if old:
            assert old in text
            (folder / "vllm" / file).write_text(text.replace(old, new))


def python(*arguments, path=(), **variables):
    """A fresh process, with none of the plugin's settings. `path` hides installed packages."""
    env = {name: value for name, value in os.environ.items() if name not in ("KV_PATCHES", "VLLM_PLUGINS")}
    env |= {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT])), **variables}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=280)


def command_json(*arguments, **options):
    """The exit code and the report of `kv-patches ARGUMENTS --json`."""
    done = python("-m", "kv_patches.cli", *arguments, "--json", **options)
    return done.returncode, json.loads(done.stdout)
