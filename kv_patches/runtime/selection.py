"""Which patches a KV_PATCHES value selects.

The most specific mention of a patch decides, wherever it stands in the list: its own name, then
its area, connector or mode, then `all`. Between equals, a removal wins.

A connector stands for its own patches and those for any connector. Removing it takes only the patches
that no remaining connector has.

The mode `observe` stands for the patches that only watch, and `backports` for those and the backports.
Removing `backports` leaves the ones that watch.
"""

import difflib
import functools
import re
from dataclasses import dataclass

from kv_patches.runtime import connectors
from kv_patches.runtime.engines import OMNI
from kv_patches.runtime.errors import StartupRefused
from kv_patches.runtime.patch import Patch

ALL, OBSERVE, BACKPORTS = "all", "observe", "backports"
_ON = ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Selection:
    added: tuple[str, ...]
    removed: tuple[str, ...]

    def includes(self, patch: Patch) -> bool:
        added, removed = _connectors(self.added), _connectors(self.removed)
        own = set(patch.known_connectors)
        # vllm-omni's connectors join its stages, and do not pass through the scheduler's transfers.
        is_shared = not own and any(each.engine is not OMNI or patch.engine is OMNI for each in added)
        if patch.name in (*self.added, *self.removed):
            return patch.name not in self.removed
        mode = OBSERVE if patch.observes else BACKPORTS if patch.is_backport else None
        if patch.area in self.removed or mode in self.removed or (own and own <= removed):
            return False
        if patch.area in self.added or own & added or is_shared:
            return True
        if mode and (mode in self.added or BACKPORTS in self.added):
            return True
        return ALL in self.added and ALL not in self.removed

    def only_observes(self, patch: Patch) -> bool:
        """Whether the patch is selected only to watch, so that it must change no request's outcome."""
        others = tuple(name for name in self.added if name not in (OBSERVE, BACKPORTS))
        return patch.observes and self.includes(patch) and not Selection(others, self.removed).includes(patch)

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

    def __post_init__(self) -> None:
        names = {patch.name for patch in self.patches}
        for patch in self.patches:
            if unknown := [name for name in patch.needs if name not in names]:
                raise ValueError(f"{patch.name} needs {', '.join(unknown)}, which is not in the catalogue")

    def __getitem__(self, name: str) -> Patch:
        return {patch.name: patch for patch in self.patches}[name]

    def select(self, value: str) -> Selection:
        names = [patch.name for patch in self.patches]
        known = list(
            dict.fromkeys([ALL, OBSERVE, BACKPORTS, *(name.partition(".")[0] for name in names), *names])
        )
        added: list[str] = []
        removed: list[str] = []
        for word in words(value):
            name = word.removeprefix("-")
            name = ALL if name in _ON else name
            if name not in known and not connectors.called(name):
                spoken = list(dict.fromkeys(each.words[0] for each in connectors.CONNECTORS))
                raise StartupRefused(
                    f"{name!r} is not the name of a patch, an area, a connector or a mode. "
                    f"Did you mean {_nearest(name, [*spoken, *known])!r}? "
                    f"`kv-patches status` lists the patches, and the connectors are {', '.join(spoken)}."
                )
            (removed if word.startswith("-") else added).append(name)
        return Selection(tuple(added or [ALL]), tuple(removed))


@functools.cache
def _connectors(names: tuple[str, ...]) -> set[connectors.KnownConnector]:
    return {each for name in names for each in connectors.called(name)}


def words(value: str) -> list[str]:
    text = re.sub(r"\s*\.\s*", ".", value.lower().replace("_", "-"))
    return re.findall(r"[^\s,;\"']+", re.sub(r"-\s+", "-", text))


def _nearest(name: str, known: list[str]) -> str:
    def likeness(candidate: str) -> float:
        # People leave the area out: "stale-output".
        spellings = (candidate, candidate.partition(".")[2])
        return max(difflib.SequenceMatcher(None, name[:100], spelling).ratio() for spelling in spellings)

    return max(known, key=likeness)
