"""The package's own source as syntax trees, for the checks of its design and the pages about it."""

import ast
import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Iterator

from tools.environments import ROOT

TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_bytes())
    for file in sorted(ROOT.glob("kv_patches/**/*.py"))
    if file != ROOT / "kv_patches/__init__.py"
}


def in_a_server(but: str = "") -> dict[str, ast.Module]:
    """The modules that a server may import, less those of one folder."""
    return {name: tree for name, tree in TREES.items() if name.split(".")[1] not in ("verify", "cli", but)}


def imported_names(module: str, tree: ast.Module) -> Iterator[str]:
    """Imports inside functions and for type checking count too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(origin, module.rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


@functools.cache
def imported_modules(module: str) -> set[str]:
    """The package's modules that `module` imports, or imports a name from."""

    def home(name: str) -> str | None:
        origin = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", origin, f"{origin}.__init__")
        return next((each for each in candidates if each in TREES), None)

    return set(filter(None, map(home, imported_names(module, TREES[module]))))


def wrap_calls(tree: ast.Module) -> list[ast.Call]:
    """The calls that put a wrapper on by hand, and not through a row."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [
        call for call in calls if isinstance(call.func, ast.Name) and call.func.id in ("wrap", "add_rule")
    ]


def is_temporary(call: ast.Call, tree: ast.Module) -> bool:
    """Whether the caller keeps the result, which is the only way to take the wrapper off again."""
    return not any(isinstance(node, ast.Expr) and node.value is call for node in ast.walk(tree))


_OPENS = {
    "thread": r"(\w+\.)?(Thread|Timer|\w+PoolExecutor|start_new_thread)|.*\.(run_in_executor|to_thread)",
    "process": r"subprocess\..*|(\w+\.)?(Popen|Process)|os\.(system|fork|exec\w+|spawn\w+)",
    "socket": r".*\.(socket|get_monitor_socket|open_connection|create_connection|start_server|getaddrinfo)"
    r"|make_zmq_socket|zmq_ctx|(Replaceable|Receiving)Engine|httpx\.(\w*Client|get|post)|.*urlopen",
    "file": r"open|os\.(open|stat|unlink|remove|rename|makedirs|mkdir)|unlink|tempfile\.\w+"
    r"|(\w+\.)?SharedMemory|.*\.(read|write)_(bytes|text)",
}


def opened(tree: ast.Module) -> Counter[str]:
    """In how many places the module starts a thread or a process, or opens a socket or a file."""
    used: list[ast.AST] = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    # This one is also passed on without being called.
    used += [node for node in ast.walk(tree) if getattr(node, "attr", "") == "run_in_executor"]
    names = [ast.unparse(node) for node in set(used)]
    return Counter(kind for name in names for kind, pattern in _OPENS.items() if re.fullmatch(pattern, name))
