"""Which patches a KV_PATCHES value selects.

The most specific mention of a patch decides, wherever it stands in the list: its own name, then
its area, then `all`. Between equals, a removal wins.
"""

import difflib
import re
from dataclasses import dataclass

from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.faults import Unfixed
from kv_patches.runtime.patch import Patch

ALL = "all"
_ON = ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Selection:
    added: tuple[str, ...]
    removed: tuple[str, ...]

    def includes(self, patch: Patch) -> bool:
        for name in (patch.name, patch.area, ALL):
            if name in self.removed:
                return False
            if name in self.added:
                return True
        return False

    def names(self, patch: Patch) -> bool:
        return patch.name in self.added

    def without(self, *names: str) -> str:
        """The KV_PATCHES value that selects the same, less these patches."""
        added = [name for name in self.added if name not in names]
        removed = [f"-{name}" for name in dict.fromkeys((*self.removed, *names))]
        return ",".join(added + removed) if added else "0"


@dataclass(frozen=True)
class Catalogue:
    patches: tuple[Patch, ...]
    unfixed: tuple[Unfixed, ...] = ()

    def __post_init__(self) -> None:
        names = {patch.name for patch in self.patches}
        for patch in self.patches:
            if unknown := [name for name in patch.needs if name not in names]:
                raise ValueError(f"{patch.name} needs {', '.join(unknown)}, which is not in the catalogue")

    def __getitem__(self, name: str) -> Patch:
        return {patch.name: patch for patch in self.patches}[name]

    def select(self, value: str) -> Selection:
        names = [patch.name for patch in self.patches]
        known = list(dict.fromkeys([ALL, *(name.partition(".")[0] for name in names), *names]))
        added: list[str] = []
        removed: list[str] = []
        for word in words(value):
            name = word.removeprefix("-")
            name = ALL if name in _ON else name
            if name not in known:
                raise StartupRefused(
                    f"{name!r} is not the name of a patch or an area. "
                    f"Did you mean {_nearest(name, known)!r}? "
                    "`kv-patches status` lists the names that KV_PATCHES accepts."
                )
            (removed if word.startswith("-") else added).append(name)
        return Selection(tuple(added or [ALL]), tuple(removed))


def words(value: str) -> list[str]:
    text = re.sub(r"\s*\.\s*", ".", value.lower().replace("_", "-"))
    return re.findall(r"[^\s,;\"']+", re.sub(r"-\s+", "-", text))


def _nearest(name: str, known: list[str]) -> str:
    def likeness(candidate: str) -> float:
        # People leave the area out: "stale-output".
        spellings = (candidate, candidate.partition(".")[2])
        return max(difflib.SequenceMatcher(None, name[:100], spelling).ratio() for spelling in spellings)

    return max(known, key=likeness)
