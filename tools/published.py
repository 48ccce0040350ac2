"""The engines' published releases, and the Python files of each, from the index that uv or pip uses."""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import requests
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, NoSuchProjectError, PyPISimple

from kv_patches.runtime.engines import Engine
from tools.environments import CACHE, uv

FILES = CACHE / "python-files"
TIMEOUT_S = 180
# A wheel's Python files lie together, between libraries of hundreds of megabytes.
_PIECE = 1 << 20

Archives = list[DistributionPackage]
"""The wheels and the source distribution of one release."""


def indexes() -> list[str]:
    """Those that uv is configured with, and pip's if it has one of its own."""
    with tempfile.TemporaryDirectory() as name:
        nothing, answer = Path(name, "nothing.txt"), Path(name, "answer.txt")
        nothing.touch()
        default = _pip_index()
        if default and "UV_DEFAULT_INDEX" not in os.environ and "UV_INDEX_URL" not in os.environ:
            nothing.write_text(f"--index-url {default}\n")
        uv("pip", "compile", nothing, "--emit-index-url", "--no-header", "--output-file", answer)
        return re.findall(r"^--(?:extra-)?index-url (\S+)", answer.read_text(), re.MULTILINE)


def _pip_index() -> str | None:
    listing = ["python3", "-m", "pip", "config", "list"]
    settings = subprocess.run(listing, capture_output=True, text=True, check=False).stdout
    found = dict(re.findall(r"^(\S+)\.index-url='(.+)'$", settings, re.MULTILINE))
    return found.get(":env:") or found.get("install") or found.get("global")


def releases(engine: Engine, addresses: list[str]) -> dict[Version, Archives]:
    """All but the yanked."""
    found: dict[Version, Archives] = {}
    for address in addresses:
        try:
            page = PyPISimple(address).get_project_page(engine.distribution, timeout=TIMEOUT_S)
        except NoSuchProjectError:
            continue
        for archive in page.packages:
            if not archive.is_yanked and archive.filename.endswith((".whl", ".tar.gz")):
                try:
                    found.setdefault(Version(archive.version or ""), []).append(archive)
                except InvalidVersion:
                    print(f"Skipping {archive.filename}, whose version is not valid", file=sys.stderr)
    return found


def folder(engine: Engine, version: Version) -> Path:
    """It holds the engine's package, and exists only once that is whole."""
    return FILES / f"{engine.distribution}=={version}"


def cached(engine: Engine) -> list[Version]:
    return [Version(path.name.partition("==")[2]) for path in FILES.glob(f"{engine.distribution}==*")]


def fetch(engine: Engine, version: Version, archives: Archives) -> None:
    FILES.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FILES) as scratch:
        unpacked = Path(scratch, "unpacked")
        for name, content in _python_files(archives):
            if name.parts[0] == engine.package and ".." not in name.parts:
                (unpacked / name).parent.mkdir(parents=True, exist_ok=True)
                (unpacked / name).write_bytes(content)
        if not unpacked.exists():
            raise ValueError(f"{engine.distribution} {version} has no package {engine.package}")
        if not folder(engine, version).exists():  # Another run may have fetched it meanwhile.
            unpacked.rename(folder(engine, version))


def _python_files(archives: Archives) -> Iterator[tuple[PurePosixPath, bytes]]:
    # An index need not give sizes. The source distribution has no libraries, so it is likely the smallest.
    by_size = sorted(archives, key=lambda archive: (archive.size or 0, archive.package_type == "wheel"))
    wheel = next((archive for archive in by_size if archive.package_type == "wheel"), None)
    if wheel and (size := _size_if_ranges_work(wheel.url)):
        yield from _from_wheel(io.BufferedReader(_RemoteFile(wheel.url, size), _PIECE))
    else:
        whole = io.BytesIO(_get(by_size[0].url).content)
        yield from _from_wheel(whole) if by_size[0] is wheel else _from_sources(whole)


def _from_wheel(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, bytes]]:
    with zipfile.ZipFile(file) as wheel:
        for member in sorted(wheel.infolist(), key=lambda member: member.header_offset):
            if member.filename.endswith(".py"):
                yield PurePosixPath(member.filename), wheel.read(member)


def _from_sources(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, bytes]]:
    with tarfile.open(fileobj=file) as sources:
        for member in sources:
            if member.isfile() and member.name.endswith(".py") and (content := sources.extractfile(member)):
                yield PurePosixPath(member.name.split("/", 1)[-1]), content.read()


def _get(url: str, span: range | None = None) -> requests.Response:
    headers = {"Range": f"bytes={span[0]}-{span[-1]}", "Accept-Encoding": "identity"} if span else {}
    response = requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_S)
    response.raise_for_status()
    return response


def _size_if_ranges_work(url: str) -> int | None:
    with _get(url, range(1)) as response:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        return int(size) if response.status_code == requests.codes.partial and size.isdecimal() else None


class _RemoteFile(io.RawIOBase):
    """Each read is one range request."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        )
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        span = range(self._position, min(self._position + len(buffer), self._size))
        content = _get(self._url, span).content if span else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
