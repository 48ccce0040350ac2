"""Sets up the environment of one engine release, with this checkout in it, and prints its folder.

    python -m tools.environments vllm-0.26.0      (or ascend-0.26.0rc1, omni-0.26.0, lint)

Environments live in the user's cache directory, so that a fresh clone reuses them.
This module needs the standard library alone, since it runs before anything is installed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kv-patches"
PYTHON = "3.11"
# Earlier builds return from a TCP write before the bytes land.
MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
ROUTER = "vllm-router==0.1.17"
# With what it imports and vLLM lacks. Its other dependencies are large, and would replace some of vLLM's.
LMCACHE = [
    "lmcache==0.5.7.post1",
    "aiofile",
    "aiofiles",
    "caio",
    "redis",
    "opentelemetry-exporter-prometheus",
]
# For vLLM 0.26.0, which has all that its front end and its vLLM workers import.
DYNAMO = ["ai-dynamo==1.4.2", "ai-dynamo-runtime==1.4.2"]
TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINT = ["ruff", "mypy", "nox", "matplotlib", "pypi-simple"]
TESTED_ALWAYS = ("vllm-0.26.0", "ascend-0.26.0rc1", "omni-0.26.0", "vllm-0.36.0", "ascend-0.18.0")
ASCEND_WITHOUT_WHEEL = ("0.23.0.post1", "0.27.1rc1", "0.28.0rc1")
EXTRA = {
    "vllm-0.10.0": ["transformers==4.53.3"],
    "vllm-0.10.1.1": ["transformers<4.56"],
    "vllm-0.23.0": ["nixl==1.3.1", ROUTER],
    "vllm-0.26.0": ["ray", "nixl==1.3.1", ROUTER],
    "vllm-0.35.0": ["ray", "nixl==1.5.2", ROUTER],
    "vllm-0.36.0": ["ray", "nixl==1.5.2", ROUTER],
}


def uv(*arguments: str | Path) -> None:
    program = shutil.which("uv") or CACHE / "uv/bin/uv"
    if not Path(program).exists():
        if subprocess.run([sys.executable, "-m", "venv", CACHE / "uv"], check=False).returncode:
            sys.exit("uv is missing, and this Python cannot install it. Install uv, or python3-venv.")
        subprocess.run([CACHE / "uv/bin/pip", "install", "--quiet", "uv"], check=True, stdout=sys.stderr)
    # A download cache of its own, so that `make_room` can empty it.
    environment = {"UV_SYSTEM_CERTS": "1", **os.environ, "UV_CACHE_DIR": str(CACHE / "downloads")}
    if subprocess.run(
        [program, "--quiet", *arguments], check=False, stdout=sys.stderr, env=environment
    ).returncode:
        sys.exit(f"uv {' '.join(map(str, arguments))} failed, as it says above.")


def environment_name(release: str) -> str:
    """From a release as people write it: 0.26, v0.26.0, "vllm-ascend 0.26.0rc1", omni==0.26.0."""
    pattern = r"(?:vllm[-_ ]?)?(ascend|omni)?[-_= ]*v?(\d+\.\d+)((?:\.\d+)*)(rc\d+|\.post\d+)?"
    match = re.fullmatch(pattern, release.strip().lower())
    if not match:
        sys.exit(f"{release!r} is not a release. Examples: 0.26.0, ascend-0.26.0rc1, omni-0.26.0")
    engine, minor, rest, suffix = match.groups("")
    return f"{engine or 'vllm'}-{minor}{rest or '.0'}{suffix}"


def requirements(name: str) -> list[str]:
    if name == "lint":
        return LINT
    engine, _, release = name.partition("-")
    number = re.sub(r"(rc|\.post)\d+$", "", release)
    packages = {
        "vllm": [f"vllm=={release}"],
        "ascend": [f"vllm=={number}", "scipy"],
        "omni": [f"vllm=={number}", f"vllm-omni=={release}"],
    }
    return [*packages[engine], MOONCAKE, *EXTRA.get(name, [])]


def set_up(name: str) -> Path:
    folder, packages = CACHE / name, requirements(name)
    stamp = folder / "requirements.stamp"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        make_room(name)
        print(f"Setting up {name} in {folder}", file=sys.stderr)
        uv("venv", "--allow-existing", "--python", PYTHON, folder)
        uv("pip", "install", "--python", folder, *packages)
        if name.startswith("ascend-"):
            install_ascend(folder, name.removeprefix("ascend-"))
        stamp.write_text(" ".join(packages))
    test_only = [] if name == "lint" else sorted(ROOT.glob("tests/**/pyproject.toml"))
    editable = [f"{ROOT}[test]", *(str(file.parent) for file in test_only)]
    uv("pip", "install", "--python", folder, *(f"--editable={path}" for path in editable))
    return folder


def set_up_lmcache(folder: Path) -> Path:
    """For PYTHONPATH. It stays out of the environment, where its connector would replace vLLM's."""
    target = folder / "lmcache"
    uv("pip", "install", "--python", folder, "--no-deps", "--target", target, *LMCACHE)
    return target


def set_up_dynamo(folder: Path) -> Path:
    """For PYTHONPATH. Only one test needs it."""
    target = folder / "dynamo"
    uv("pip", "install", "--python", folder, "--no-deps", "--target", target, *DYNAMO)
    return target


def set_up_prometheus(folder: Path) -> Path:
    """Beforehand, since the test that runs it has no network. Returns the environment's folder."""
    subprocess.run([ROOT / "tools/system-packages", "prometheus"], check=True)
    return folder


def download_trained_model(folder: Path) -> Path:
    """Into the user's Hugging Face cache. Returns the model's folder."""
    arguments = f"{TRAINED_MODEL!r}, allow_patterns=['*.json', '*.safetensors', '*.txt']"
    script = f"import huggingface_hub; print(huggingface_hub.snapshot_download({arguments}))"
    return Path(subprocess.check_output([folder / "bin/python", "-c", script], text=True).strip())


def make_room(name: str) -> None:
    """Keeps the cache within 50 GB: an environment takes up to 9, and most of them share files."""
    if (CACHE / name).exists():
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    used_gb = int(subprocess.check_output(["du", "-sk", CACHE]).split()[0]) * 1024 / 1e9
    if used_gb > 40:
        print(f"The cache has {used_gb:.0f} GB. Removing what `make test` does not need.", file=sys.stderr)
        for stamp in CACHE.glob("*/requirements.stamp"):
            if stamp.parent.name not in ("lint", *TESTED_ALWAYS):
                shutil.rmtree(stamp.parent)
        uv("cache", "clean")


def sources(distribution: str, release: str) -> Path:
    """The unpacked source distribution. It is fetched but never built, which would need a device."""
    folder = CACHE / "sources" / f"{distribution}-{release}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        # Metadata given in advance keeps uv from building; its lock file then has the address.
        (scratch / "uv.toml").write_text(
            f'[[dependency-metadata]]\nname = "{distribution}"\nversion = "{release}"\n'
        )
        (scratch / "wanted.txt").write_text(f"{distribution}=={release}")
        lock = ("--no-binary", distribution, "--python-version", PYTHON, "--output-file", "pylock.toml")
        uv("--directory", scratch, "pip", "compile", "wanted.txt", *lock)
        [address] = re.findall(r'sdist = \{ url = "([^"]+)"', (scratch / "pylock.toml").read_text())
        archive, _ = urllib.request.urlretrieve(address, scratch / "sources.tar.gz")
        (scratch / "unpacked").mkdir()
        subprocess.run(
            ["tar", "-xf", archive, "-C", scratch / "unpacked", "--strip-components=1"], check=True
        )
        (scratch / "unpacked").rename(folder)
    return folder


def install_ascend(folder: Path, release: str) -> None:
    """Without its dependencies, which need Huawei's toolkit."""
    if release not in ASCEND_WITHOUT_WHEEL:
        uv("pip", "install", "--python", folder, "--no-deps", "--no-build", f"vllm-ascend=={release}")
        return
    package = site_packages(folder) / "vllm_ascend"
    shutil.copytree(sources("vllm-ascend", release) / package.name, package, dirs_exist_ok=True)
    (package / "_build_info.py").write_text('__device_type__ = "A2"\n')
    declare_version(package.parent, package.name, release)


def site_packages(folder: Path) -> Path:
    return folder / f"lib/python{PYTHON}/site-packages"


def declare_version(site: Path, package: str, version: str) -> None:
    """Gives a package whose files were only copied to `site` the version that pip would have."""
    metadata = site / f"{package}-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")


if __name__ == "__main__":
    print(set_up("lint" if sys.argv[1] == "lint" else environment_name(sys.argv[1])))
