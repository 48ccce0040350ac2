import email
import subprocess
import warnings
from pathlib import Path

from setuptools import find_packages, setup

RELEASE = "0.2.0"
ROOT = Path(__file__).resolve().parent


def version() -> str:
    """The release, and the commit if there is one. A shallow clone could not give a count of commits."""
    if (ROOT / ".git").exists():
        # Naming the repository keeps git from one further up, and lets it read a copy that another user owns.
        git = ["git", "--no-optional-locks", f"--git-dir={ROOT / '.git'}", f"--work-tree={ROOT}"]
        try:
            commit = subprocess.check_output([*git, "rev-parse", "--verify", "--quiet", "HEAD"], text=True)
            edits = subprocess.check_output([*git, "status", "--porcelain", "--untracked-files=no"])
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"the version will not name its commit: {error}", stacklevel=1)
        else:
            return f"{RELEASE}+g{commit[:12]}{'.dirty' if edits else ''}"
    # A source distribution keeps the version that it was made with.
    if (ROOT / "PKG-INFO").exists():
        return email.message_from_bytes((ROOT / "PKG-INFO").read_bytes())["Version"]
    return RELEASE


setup(
    name="kv-patches",
    version=version(),
    license_expression="Apache-2.0",
    description="Fixes for KV-transfer faults in released builds of vLLM, vllm-ascend and vllm-omni",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["kv_patches", "kv_patches.*"]),
    package_data={"kv_patches": ["py.typed"]},
    # No engine here, and no upper bounds: installing beside an engine must not move it.
    install_requires=["wrapt>=1.15", "packaging>=22", "rich>=13"],
    extras_require={
        "vllm": ["vllm", "torch"],
        "mooncake": ["mooncake-transfer-engine"],
        "ascend": ["vllm-ascend", "torch-npu"],
        "omni": ["vllm-omni"],
        "test": ["pytest", "pytest-mock", "hypothesis"],
    },
    entry_points={
        "console_scripts": ["kv-patches = kv_patches.cli:main"],
        "vllm.general_plugins": ["kv_patches = kv_patches:register"],
        "vllm_omni.general_plugins": ["kv_patches = kv_patches:register"],
    },
)
