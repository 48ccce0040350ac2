"""Hands the result of the start-up check on to the server's later processes, through the environment.

The check parses the engine's source, which is most of what start-up costs. Its result is reused only
where the check would find the same: with the same package, catalogue and selection, the same engine
versions, and the same bytes in every engine file that the check read or looked for. One digest covers
all of that and the result itself, so a value that is damaged is passed over like one that is stale.
"""

import base64
import contextlib
import hashlib
import json
import os
import zlib
from pathlib import Path

import kv_patches
from kv_patches.runtime.assessment import Assessment, State
from kv_patches.runtime.build import Build
from kv_patches.runtime.connectors import CONNECTORS
from kv_patches.runtime.patch import Hook, Patch
from kv_patches.runtime.selection import Catalogue, Selection

VARIABLE = "KV_PATCHES_CHECKED"


def save(assessments: list[Assessment], catalogue: Catalogue, build: Build, selection: Selection) -> None:
    """Puts the result in the environment. `build` must be the assessed one, which knows the files read."""
    rows = [
        (
            (each.state, each.reason, each.untested, each.needed_by),
            [*map(_hooks(each.patch).index, each.hooks)],
            [*map(CONNECTORS.index, each.stops)],
        )
        for each in assessments
    ]
    result = json.dumps([build.source.modules_read(), rows]).encode()
    packed = base64.urlsafe_b64encode(zlib.compress(result)).decode()
    # If a file of the package cannot be read, each process checks for itself.
    with contextlib.suppress(OSError):
        os.environ[VARIABLE] = f"{_digest(result, catalogue, build, selection)}.{packed}"


def load(catalogue: Catalogue, build: Build, selection: Selection) -> list[Assessment] | None:
    """The result that an earlier process has saved for this very build, or None."""
    digest, _, packed = os.environ.get(VARIABLE, "").partition(".")
    try:
        result = zlib.decompress(base64.urlsafe_b64decode(packed))
        if digest != _digest(result, catalogue, build, selection):
            return None
    except (ValueError, TypeError, LookupError, AttributeError, OSError, zlib.error):
        return None
    rows = zip(catalogue.patches, json.loads(result)[1], strict=True)
    return [
        Assessment(
            patch,
            State(state),
            reason,
            untested,
            hooks=tuple(_hooks(patch)[index] for index in hooks),
            needed_by=tuple(needed_by),
            stops=tuple(CONNECTORS[index] for index in stops),
        )
        for patch, ((state, reason, untested, needed_by), hooks, stops) in rows
    ]


def _hooks(patch: Patch) -> tuple[Hook, ...]:
    return (*patch.hooks, *patch.fallback)


def _digest(result: bytes, catalogue: Catalogue, build: Build, selection: Selection) -> str:
    declared = [
        (patch.name, patch.needs, [(hook.module, hook.seams) for hook in _hooks(patch)])
        for patch in catalogue.patches
    ]
    engine_files = [build.source.digest(module) for module in json.loads(result)[0]]
    facts = (result, selection, build.versions, engine_files, declared, _package_files())
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _package_files() -> list[str]:
    """The digests of the package's files that a server can import."""
    root = Path(kv_patches.__file__).parent
    folders = [each for each in root.glob("*/") if each.name not in ("cli", "verify")]
    files = sorted([*root.glob("*.py"), *(file for each in folders for file in each.rglob("*.py"))], key=str)
    # With no source to compare, as in a zip, nothing can match.
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files] or [os.urandom(16).hex()]
