"""A seam is a place in an engine that a patch wraps, calls or reads, written as text:

Scheduler.running                          it exists (a field, an attribute, a class...)
Scheduler.add_request(request)             it can be called with just these arguments
Scheduler._preempt_request(request, ...)   its parameters start with these
vllm.v1.request:Request.resumable          it is in another module than the hook's
Scheduler.old(a) | Scheduler.new(a, b)     releases differ, and the patch handles each
"""

import ast
from dataclasses import dataclass

from kv_patches.runtime.source import Function, Source


@dataclass(frozen=True)
class Drift:
    """A seam that is not as its patch expects."""

    expected: str
    found: str | None

    def __str__(self) -> str:
        if self.found is None:
            return f"{self.expected} is missing"
        return f"{self.expected} is now {self.found}"


@dataclass(frozen=True)
class Seam:
    module: str
    path: str
    parameters: tuple[str, ...] | None

    @classmethod
    def alternatives(cls, text: str, home: str) -> list["Seam"]:
        seams = []
        for alternative in text.split("|"):
            address, call, listed = alternative.strip().removesuffix(")").partition("(")
            module, _, path = address.rpartition(":")
            parameters = tuple(listed.replace(",", " ").split()) if call else None
            seams.append(cls(module or home, path, parameters))
        return seams

    def __str__(self) -> str:
        call = "" if self.parameters is None else f"({', '.join(self.parameters)})"
        return f"{self.module}:{self.path}{call}"

    def drift(self, source: Source) -> Drift | None:
        node = source.find(f"{self.module}:{self.path}")
        if node is None:
            return Drift(str(self), None)
        if self.parameters is None:
            return None
        if not isinstance(node, Function):
            return Drift(str(self), "not a function")
        found = _parameters(node)
        if _accepts(found, self.parameters):
            return None
        return Drift(str(self), f"{self.path}({', '.join(found)})")


def members(owner: str, *names: str) -> tuple[str, ...]:
    """The seams of one class."""
    return tuple(f"{owner}.{name}" for name in names)


def drift(text: str, home: str, source: Source) -> Drift | None:
    """How the source differs from the seam `text`. None if any of its alternatives fits."""
    misses = []
    for seam in Seam.alternatives(text, home):
        miss = seam.drift(source)
        if miss is None:
            return None
        misses.append(miss)
    return min(misses, key=lambda miss: miss.found is None)


def _parameters(function: Function) -> list[str]:
    """The function's parameters without `self`, as in ["request", "timestamp=...", "*args"]."""
    spec = function.args
    positional = [*spec.posonlyargs, *spec.args]
    required = len(positional) - len(spec.defaults)
    found = [arg.arg + ("" if i < required else "=...") for i, arg in enumerate(positional)]
    if spec.vararg:
        found.append(f"*{spec.vararg.arg}")
    keywords: list[tuple[ast.arg, ast.expr | None]] = list(
        zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
    )
    found += [arg.arg + ("=..." if default else "") for arg, default in keywords]
    if spec.kwarg:
        found.append(f"**{spec.kwarg.arg}")
    return found[1:] if found[:1] in (["self"], ["cls"]) else found


def _accepts(found: list[str], expected: tuple[str, ...]) -> bool:
    for index, name in enumerate(expected):
        if name == "..." or (index < len(found) and found[index].startswith("*")):
            return True
        if index >= len(found) or found[index].removesuffix("=...") != name:
            return False
    return all(extra.startswith("*") or extra.endswith("=...") for extra in found[len(expected) :])
