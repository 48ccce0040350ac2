"""Looks definitions up in an engine's source files, without importing them.

Reading instead of importing lets start-up check every seam before any is touched, notice a module
that has moved (whose import hook would never fire), and judge an engine that cannot be imported
on this host.

An address is "module" or "module:Name.member". Imported names and base classes are followed.
"""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Source:
    def __init__(self, roots: Mapping[str, Path]) -> None:
        """`roots` gives the folder of each top-level package."""
        self._roots = roots
        self._digests: dict[str, str | None] = {}
        self._trees: dict[str, ast.Module | None] = {}
        self._attributes: dict[ast.ClassDef, dict[str, ast.AST]] = {}

    def exists(self, module: str) -> bool:
        return self.digest(module) is not None

    def digest(self, module: str) -> str | None:
        """A digest of the module's file as it was first read. None if there is no such file."""
        if module not in self._digests:
            self._read(module)
        return self._digests[module]

    def modules_read(self) -> list[str]:
        """The modules that have been looked up so far, whether they exist or not."""
        return list(self._digests)

    def find(self, address: str) -> ast.AST | None:
        """The module, class, function or assignment at `address`."""
        module, _, path = address.partition(":")
        return self._in_module(module, path.split(".") if path else [], frozenset())

    def _file(self, module: str) -> Path | None:
        package, *parts = module.split(".")
        if package not in self._roots:
            return None
        base = self._roots[package].joinpath(*parts)
        return next(
            (file for file in (base / "__init__.py", base.with_suffix(".py")) if file.is_file()), None
        )

    def _read(self, module: str) -> bytes:
        file = self._file(module)
        text = file.read_bytes() if file else b""
        self._digests.setdefault(module, f"{file.name} {hashlib.sha256(text).hexdigest()}" if file else None)
        return text

    def _tree(self, module: str) -> ast.Module | None:
        if module not in self._trees:
            text = self._read(module)
            self._trees[module] = ast.parse(text, str(self._file(module))) if self.exists(module) else None
        return self._trees[module]

    def _in_module(self, module: str, path: list[str], seen: frozenset[str]) -> ast.AST | None:
        tree = self._tree(module)
        address = f"{module}:{'.'.join(path)}"
        if tree is None or address in seen:
            return None
        if not path:
            return tree
        seen |= {address}
        name, *members = path
        for node in _statements(tree):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        origin = self._absolute(module, node)
                        if not members and not self.exists(origin):
                            return node
                        if self.exists(f"{origin}.{alias.name}"):
                            return self._in_module(f"{origin}.{alias.name}", members, seen)
                        return self._in_module(origin, [alias.name, *members], seen)
            elif _binds(node, name):
                if not members:
                    return node
                if isinstance(node, ast.ClassDef):
                    return self._in_class(module, node, members[0], seen)
        return None

    def _in_class(self, module: str, cls: ast.ClassDef, member: str, seen: frozenset[str]) -> ast.AST | None:
        # The last definition wins, as it does after `@overload` stubs.
        for node in reversed(list(_statements(cls))):
            if _binds(node, member):
                return node
        if cls not in self._attributes:
            self._attributes[cls] = _attributes(cls)
        if member in self._attributes[cls]:
            return self._attributes[cls][member]
        for base in cls.bases:
            name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
            if found := self._in_module(module, [*name.split("."), member], seen):
                return found
        return None

    def _absolute(self, module: str, node: ast.ImportFrom) -> str:
        file = self._file(module)
        package = module if file and file.name == "__init__.py" else module.rpartition(".")[0]
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """The statements of a module or class, with those under `if` and `try`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _statements(node)
        else:
            yield node


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.ClassDef | Function):
        return node.name == name
    if isinstance(node, ast.Import):
        return any((alias.asname or alias.name) == name for alias in node.names)
    if isinstance(node, ast.AnnAssign):
        return _is_name(node.target, name)
    return isinstance(node, ast.Assign) and any(_is_name(target, name) for target in node.targets)


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _attributes(cls: ast.ClassDef) -> dict[str, ast.AST]:
    """What the class's methods assign on `self`."""
    return {
        node.attr: node
        for node in ast.walk(cls)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and _is_name(node.value, "self")
    }


def identifiers(node: ast.AST) -> set[str]:
    """The names, attributes and parameters that the code uses. Comments and strings do not count."""
    names: set[str] = set()
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name):
            names.add(inner.id)
        elif isinstance(inner, ast.Attribute):
            names.add(inner.attr)
        elif isinstance(inner, ast.arg | ast.keyword) and inner.arg:
            names.add(inner.arg)
    return names
