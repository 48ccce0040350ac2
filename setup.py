from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="kv-patches",
    version="0.1.0",
    description="Fixes for KV-transfer faults in released builds of vLLM, vllm-ascend and vllm-omni",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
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
