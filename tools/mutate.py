"""Prints one small, random change to the patches' rules as a diff, to see whether the tests can fail.

    python -m tools.mutate SEED | git apply && make test

A seed gives the same change as long as the source is the same.
"""

import ast
import copy
import difflib
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.environments import ROOT

RULES = ("scheduler", "worker", "connectors", "dcp", "omni/connectors")
_NEIGHBOURS: dict[type[ast.AST], type[ast.AST]] = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
}
_ONLY_TELLS = re.compile(r"logger\.|activity\.|[A-Z_]+\.record\(")

Change = tuple[ast.expr | ast.stmt, str]
"""A piece of code, and the text that takes its place."""


def changes(node: ast.AST) -> Iterator[Change]:
    match node:
        case ast.If(test) | ast.IfExp(test):
            yield test, f"not ({ast.unparse(test)})"
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Delete() if not _ONLY_TELLS.match(
            ast.unparse(node)
        ):
            yield node, "pass"
        case ast.BoolOp(operator) | ast.BinOp(_, operator) | ast.Compare(_, [operator]):
            if neighbour := _NEIGHBOURS.get(type(operator)):
                changed = copy.copy(node)
                vars(changed).update(op=neighbour(), ops=[neighbour()])
                yield node, f"({ast.unparse(changed)})"


def candidates(file: Path) -> list[Change]:
    functions = [
        node
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    nodes = dict.fromkeys(node for function in functions for node in ast.walk(function))
    return [change for node in nodes for change in changes(node)]


def diff(seed: int) -> str:
    files = sorted(file for folder in RULES for file in (ROOT / "kv_patches" / folder).rglob("*.py"))
    file, (node, text) = random.Random(seed).choice(
        [(file, each) for file in files for each in candidates(file)]
    )
    lines = file.read_text(encoding="utf-8").splitlines(keepends=True)
    first, last = node.lineno - 1, (node.end_lineno or 0) - 1
    changed = lines[first][: node.col_offset] + text + lines[last][node.end_col_offset :]
    name = file.relative_to(ROOT)
    return "".join(
        difflib.unified_diff(lines, [*lines[:first], changed, *lines[last + 1 :]], f"a/{name}", f"b/{name}")
    )


if __name__ == "__main__":
    print(diff(int(sys.argv[1])), end="")
