"""Writes docs/inside-a-server.md from the adapters' rows, the package's source and `tools/resources.py`."""

import ast
import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from kv_patches import listing
from kv_patches.runtime import adapter
from kv_patches.runtime.rows import Effect, Row
from tools import package
from tools.resources import COMPUTED_METHODS, INFLUENCE, RESOURCES, SHARED_MODULES, UPSTREAMS_FIELDS

_FIELDS = "kv_patches.engine.added_fields"
_INTRODUCTION = """\
This page lists what the package does in a server's processes, for someone who has to approve it. It covers
every release and connector, and one server runs only a part: `kv_patches_active` in its
[metrics](monitoring.md) names the patches that can act there.

With `KV_PATCHES` off, the package reads that variable and does nothing else. With it on, the package starts
no process, changes no file of the engine, and connects only to peers that the server's config or its requests
lead to. It sets the variables `KV_PATCHES_BOARD`, `KV_PATCHES_CHECKED` and `VLLM_RAY_EXTRA_ENV_VARS_TO_COPY`
for the server's later processes, and on vllm-ascend `MC_TRANSFER_TIMEOUT` while it builds a transfer engine.

## What a client or a peer can make it do

The engines do not authenticate hand-offs or transfers, and nor do the patches. Let only the router reach a
prefill or decode server, and only its peers reach its transfer ports.
"""


def page() -> Iterator[str]:
    yield _INTRODUCTION
    for party, powers in INFLUENCE.items():
        yield f"**{party}**\n"
        yield "\n".join(f"- {each}" for each in powers) + "\n"
    for kind, title in {"thread": "Threads", "socket": "Sockets", "file": "Files"}.items():
        yield f"## {title}\n"
        yield "| What | Patch | What a client or a peer decides | Source |\n| --- | --- | --- | --- |"
        for each in (each for each in RESOURCES if each.kind == kind):
            yield f"| {each.what} | {_names(each.patches)} | {each.control} | {_link(each.module)} |"
        yield ""
    yield from _fields()
    yield from _temporary_wraps()
    yield from _lasting_wraps()


def _names(patches: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(patches))) or "any"


def _link(module: str, text: str = "") -> str:
    path = module.removeprefix("kv_patches.").replace(".", "/")
    return f"[{text or path.rpartition('/')[2] + '.py'}](../kv_patches/{path}.py)"


@functools.cache
def _rows() -> list[Row]:
    """Every row that changes something, with the outermost rule of a method first."""
    adapters = [adapter.ROWS, *map(listing.rows_of, listing.ADAPTERS)]
    places: dict[object, tuple[int, int]] = {}
    for number, rows in enumerate(adapters):
        for place, row in enumerate(rows):
            places.setdefault(row.identity, (-number, place))
    found = [row for row in itertools.chain(*adapters) if row.function]
    return sorted(found, key=lambda row: places[row.identity])


def _function(row: Row) -> Callable[..., object]:
    function = row.function
    while isinstance(function, functools.partial):
        function = function.func
    assert function
    return function if hasattr(function, "__qualname__") else type(function)


@functools.cache
def _patches_of(module: str) -> frozenset[str]:
    """The patches that are declared in a module or have a rule there, or else those of its importers."""
    if (listed := SHARED_MODULES.get(module.removeprefix("kv_patches."))) is not None:
        return frozenset(listed)
    homes = {name: f"kv_patches.{home.partition(':')[0]}" for name, (_, home) in listing.HOMES.items()}
    own = {name for name in homes if homes[name] == module}
    own.update(*(row.patches for row in _rows() if _function(row).__module__ == module))
    if own or module.startswith("kv_patches.runtime."):
        return frozenset(own)
    importers = [each for each in package.in_a_server() if module in package.imported_modules(each)]
    rules = [each for each in importers if not each.endswith(".adapter")]
    return frozenset().union(*map(_patches_of, rules or importers))


def _fields() -> Iterator[str]:
    yield "## Added fields\n"
    yield "A stock peer or worker ignores each of these. A client can set those in a hand-off or in"
    yield "`kv_transfer_params`, and a peer those in a pull. The package sets the rest, within one server"
    yield "or one vllm-omni pipeline.\n"
    yield "| Field | Where it travels, and what it says | Patch |\n| --- | --- | --- |"
    for assignment, text in itertools.pairwise(package.TREES[_FIELDS].body):
        match assignment, text:
            case ast.Assign([ast.Name(name)], ast.Constant(str(field))), ast.Expr(ast.Constant(str(about))):
                patches = frozenset().union(*map(_patches_of, _users_of(name)))
                yield f"| `{field}` | {' '.join(about.split())} | {_names(patches)} |"
    for field, (patch, about) in UPSTREAMS_FIELDS.items():
        yield f"| `{field}` | {about} | `{patch}` |"
    yield ""


@functools.cache
def _fields_in(module: str) -> set[str]:
    tree = package.TREES[module]
    imported = (each for each in package.imported_names(module, tree) if each.startswith(f"{_FIELDS}."))
    read = re.findall(r"\badded_fields\.(\w+)", ast.unparse(tree))
    return {each.rpartition(".")[2] for each in imported}.union(read)


def _users_of(field: str) -> list[str]:
    users = [each for each in package.in_a_server() if _FIELDS in package.imported_modules(each)]
    return [each for each in users if field in _fields_in(each)]


def _temporary_wraps() -> Iterator[str]:
    yield "## Wrappers that code puts on by itself\n"
    yield "Most of these last for one call, one scheduling pass or one transfer. The object and the method"
    yield "are as the source names them. Any of the patches may bring the function that does it.\n"
    yield "| Object | Method | Put on by | Patch |\n| --- | --- | --- | --- |"
    for module, tree in package.in_a_server().items():
        if module in ("kv_patches.runtime.rows", "kv_patches.runtime.wrapping"):
            continue
        functions = [
            node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
        lines = []
        for call in sorted(package.wrap_calls(tree), key=lambda call: call.lineno):
            outermost = next(each.name for each in functions if call in ast.walk(each))
            target, method = ast.unparse(call.args[0]), _method(call.args[1], module)
            by = _link(module, f"`{module.rpartition('.')[2]}.{outermost}`")
            lines.append(f"| `{target}` | {method} | {by} | {_names(_patches_of(module))} |")
        yield from dict.fromkeys(lines)
    yield ""


def _method(name: ast.expr, module: str) -> str:
    found: object = sys.modules.get(module)
    for part in ast.unparse(name).split("."):
        found = getattr(found, part, None)
    value = name.value if isinstance(name, ast.Constant) else found
    return (
        f"`{value}`"
        if isinstance(value, str)
        else COMPUTED_METHODS.get(module.removeprefix("kv_patches."), "see the source")
    )


def _lasting_wraps() -> Iterator[str]:
    yield "## Wrapped methods\n"
    yield "A method has one wrapper. It runs the rules in this order, and the last one calls the engine."
    yield "*When built* is a hook on the class's `__init__`. *At import* is a change that is no wrapper: it"
    yield "turns a rule on, or adds a name to the class or the module.\n"
    classes: dict[str, dict[str, dict[str, set[str]]]] = defaultdict(lambda: defaultdict(dict))
    for row in _rows():
        special = {Effect.BUILT: "*when built*", Effect.IMPORTED: "*at import*"}
        method = special.get(row.kind) or " or ".join(f"`{each}`" for each in dict.fromkeys(row.methods))
        function = _function(row)
        name = function.__qualname__.replace(".<locals>", "").removesuffix(".<lambda>")
        name = name if name[0].isupper() else f"{function.__module__.rpartition('.')[2]}.{name}"
        rule = _link(function.__module__, f"`{name.removesuffix('.<lambda>')}`")
        classes[row.target.address][method].setdefault(rule, set()).update(row.patches)
    for address, methods in sorted(classes.items()):
        yield f"### `{address}`\n"
        yield "| Method | Rule | Patch |\n| --- | --- | --- |"
        for method, rules in sorted(methods.items()):
            for number, (rule, patches) in enumerate(rules.items()):
                yield f"| {'' if number else method} | {rule} | {_names(patches)} |"
        yield ""
