"""The rules that hold for all of the package's source. Each check is also shown code that breaks it."""

import ast
import graphlib
import re
import sys
from collections import Counter, defaultdict

import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli.effects import WITHOUT_A_FAULT
from kv_patches.listing import ADAPTERS, BACKPORTS_WITHOUT_A_LINK, HOMES
from kv_patches.runtime.build import Build
from kv_patches.runtime.connectors import CONNECTORS
from kv_patches.runtime.engines import ENGINES
from kv_patches.runtime.source import Source
from tools.environments import ROOT
from tools.package import (
    TREES,
    imported_modules,
    imported_names,
    in_a_server,
    is_temporary,
    opened,
    wrap_calls,
)
from tools.resources import RESOURCES

LAYERS = [
    "cli",
    "verify",
    "catalogue",
    "listing",
    "connectors omni",
    "transfer",
    "scheduler dcp",
    "ranks",
    "engine",
    "runtime",
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}
NOT_THE_ENGINES = {
    "add_argument_group",  # argparse's
    *("is_healthy", "enable_blending", "free_lookup_locks", "mm_hash_to_token_values"),  # LMCache's
    *("lmcache_engine", "retrieve_layer", "store_layer"),  # too
    "submit",  # concurrent.futures'
    "with_soft_pin",  # Mooncake's
    *("batch_is_exist", "batch_put_from_multi_buffers", "batch_get_into_multi_buffers", "group_ids"),  # too
    "batch_get_into_layers",  # MemCache's
}
NO_MATTER_OF_RELEASE = {
    "kv_patches.omni.standalone.handoff": {"multimodal_output"},  # An output of text has none.
    "kv_patches.omni.standalone.outbox": {"buffer_ttl_seconds"},  # Only some connectors have a pool.
    "kv_patches.ranks.adapter": {"execute_model_ray"},  # Only Ray's derived class has its own.
    "kv_patches.scheduler.error_messages": {"output"},  # Offline, a request has no queue.
    "kv_patches.scheduler.kv_delivery": {"_kv_transfer_config", "requires_kv_delivery"},  # Third parties'
}
"""What may be asked outside a releases.py, since the answer depends on the object and not on the build."""


def part_of(module):
    return module.split(".")[1]


def modules_outside(*parts):
    return {module: tree for module, tree in TREES.items() if part_of(module) not in parts}


def imported_parts(module, tree):
    names = imported_names(module, tree)
    return {part_of(name) for name in names if name.startswith("kv_patches.")} & DEPTH.keys()


def imports_upwards(module, tree):
    return [part for part in imported_parts(module, tree) if DEPTH[part] < DEPTH[part_of(module)]]


def own_ways_to_wrap(module, tree):
    banned = r"_kv_patches\w*|wrap_(function_wrapper|object\w*)|\w*function_wrapper|apply_patch"
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(
            r"(wrapt\.)?FunctionWrapper|wrapt\.decorator", ast.unparse(node.func)
        ):
            found.append(ast.unparse(node.func))
        elif isinstance(node, ast.Attribute | ast.alias | ast.Constant):
            word = getattr(
                node, {ast.Attribute: "attr", ast.alias: "name", ast.Constant: "value"}[type(node)]
            )
            if re.fullmatch(banned, str(word)) or ast.unparse(node) == "wrapt.decorator":
                found.append(word)
    return found


class EmptySource(Source):
    """It notes what it is asked for, which is the only way to learn what a sign of a patch's own reads."""

    def __init__(self):
        super().__init__({})
        self.asked = []

    def find(self, address):
        self.asked.append(address)


def declared_names():
    build, texts = Build({engine: engine.releases[-1] for engine in ENGINES}, EmptySource()), []
    for patch in CATALOGUE.patches:
        hooks = (*patch.hooks, *patch.fallback)
        texts += [seam for hook in hooks for seam in hook.seams]
        for sign in (*patch.not_needed.values(), *patch.unsupported.values(), *(hook.when for hook in hooks)):
            texts += sign.about
            sign.holds(build)
    # A seam's module and parameters are not what it declares.
    return set(re.findall(r"\w+", re.sub(r"[\w.]+:|\(.*?\)", "", " ".join(texts + build.source.asked))))


def is_dict_of_attributes(node):
    return re.fullmatch(r"vars\(.+\)|.+\.__dict__", ast.unparse(node)) is not None


def probes(tree):
    """Each expression that names an attribute."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("hasattr" | "getattr" | "wrap"), [_, name, *_]):
                yield name
            case ast.Call(ast.Attribute(owner, "get" | "pop"), [name, *_]) if is_dict_of_attributes(owner):
                yield name
            case ast.Compare(name, [ast.In() | ast.NotIn()], [owner]) if is_dict_of_attributes(owner):
                yield name


def strings(node, module, tree, depth=4):
    """What the expression may be: followed through constants, loops, and the calls in its own file."""

    def among(*nodes):
        return {text for each in nodes for text in strings(each, module, tree, depth - 1)}

    match node if depth else None:
        case ast.Constant(str(text)):
            return {text}
        case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.Dict(items):
            return among(*items)
        case ast.IfExp(_, one, other):
            return among(one, other)
        case ast.Attribute(ast.Name(owner), name) if name.isupper():
            return constant(getattr(sys.modules.get(module), owner, None), name)
        case ast.Name(name):
            return constant(sys.modules.get(module), name) or among(*bindings(name, node.lineno, tree))
    return set()


def constant(owner, name):
    value = getattr(owner, name, None)
    values = value if isinstance(value, tuple | list | set | frozenset | dict) else [value]
    return {each for each in values if isinstance(each, str)}


def bindings(name, line, tree):
    """The expressions that give `name` its value, at the top of the file or in a function around `line`."""
    functions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.lineno <= line <= node.end_lineno
    ]
    for node in [*tree.body, *(node for function in functions for node in ast.walk(function))]:
        match node:
            case ast.Assign([ast.Name(target)], value) if target == name:
                yield value
            case ast.For(target, values) | ast.comprehension(target, values):
                yield from looped_over(name, target, values)
    for function in functions:
        parameters = [each.arg for each in function.args.args if each.arg != "self"]
        for call in ast.walk(tree) if name in parameters else ():
            if isinstance(call, ast.Call) and ast.unparse(call.func).removeprefix("self.") == function.name:
                yield from call.args[parameters.index(name) :][:1]


def looped_over(name, target, values):
    match target, values:
        case ast.Name(first), _ if first == name:
            yield values
        case ast.Tuple([ast.Name(first), *_]), ast.Call(ast.Attribute(mapping, "items")) if first == name:
            yield mapping
        case ast.Tuple([ast.Name(first), *_]), ast.Tuple(rows) | ast.List(rows) if first == name:
            yield from (row.elts[0] for row in rows if isinstance(row, ast.Tuple))


def undeclared_probes(module, tree):
    names = {name for node in probes(tree) for name in strings(node, module, tree)}
    # What the package itself puts on a message bears its name.
    return [name for name in names - KNOWN if "kv_patches" not in name and not name.startswith("__")]


KNOWN = declared_names() | NOT_THE_ENGINES


def shared_class_names(trees):
    """A leading underscore does not make another name."""
    homes = defaultdict(list)
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    return {name: modules for name, modules in homes.items() if len(modules) > 1}


def ends_of_steps(module, tree):
    return [
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr == "update_from_output"
    ]


def higher_patches(module, tree):
    named = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)} & HOMES.keys()
    return [name for name in named if DEPTH[HOMES[name][1].partition(".")[0]] < DEPTH[part_of(module)]]


def named_connectors(module, tree):
    """Comments are not in the tree. "Offloading" and "multi" are ordinary words too."""
    makers = "nixl|mooncake|lmcache|moriio|hf3fs"
    classes = "|".join(name for each in CONNECTORS for name in each.names if "Multi" not in name)
    return re.findall(f"{makers}|{classes}", ast.unparse(tree), re.IGNORECASE)[:1]


def release_probes(module, tree):
    """Signs, and questions about what an object has. A declaration keeps the signs of its upstream fix."""
    declarations = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith("PATCH")
    ]
    declared = {node for each in declarations for node in ast.walk(each)}
    found = []
    for node in set(ast.walk(tree)) - declared:
        match node:
            case ast.Call(ast.Name("defines" | "mentions" | "Sign")):
                found.append(ast.unparse(node))
            case ast.Call(ast.Name("release"), [ast.Name(engine), _]) if engine.isupper():
                found.append(ast.unparse(node))
            case (
                ast.Call(ast.Name("hasattr"), [_, name])
                | ast.Call(ast.Name("getattr"), [_, name, _])
                | ast.Compare(name, [ast.In() | ast.NotIn()], [ast.Call(ast.Name("vars"))])
            ):
                found += [each for each in strings(name, module, tree) if "kv_patches" not in each]
    return [] if module.endswith(".releases") else set(found) - NO_MATTER_OF_RELEASE.get(module, set())


def lasting_wraps(module, tree):
    """What stays on without being a row, and any `ROWS` that the listing would not land."""
    is_listed = module.partition(".")[2] in ADAPTERS
    found = [
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "ROWS" and not is_listed
    ]
    calls = () if module.endswith(".adapter") else wrap_calls(tree)
    found += [call.lineno for call in calls if not is_temporary(call, tree)]
    return found + [
        node.lineno
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Hook"
    ]


def unregistered_fields(module, tree):
    """Names of the package's own on a message or an object. Those of metrics are in the runtime."""
    words = [getattr(node, "attr", None) or getattr(node, "arg", None) for node in ast.walk(tree)]
    words += [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    found = [word for word in words if isinstance(word, str) and re.fullmatch(r"kv_patches_\w*", word)]
    return [] if module == "kv_patches.engine.added_fields" else found


def undeclared_resources(module, tree):
    declared = Counter()
    for each in RESOURCES:
        declared[each.kind] += each.places * (f"kv_patches.{each.module}" == module)
    found = opened(tree)
    kinds = [kind for kind in found | declared if found[kind] != declared[kind]]
    return [f"{kind}: {found[kind]} in the source, and {declared[kind]} declared" for kind in kinds]


def findings(check, trees):
    return {module: sorted(set(found)) for module, tree in trees.items() if (found := check(module, tree))}


def test_imports_run_one_way():
    assert findings(imports_upwards, TREES) == {}


def test_no_two_parts_import_each_other():
    graph = defaultdict(set)
    for module, tree in TREES.items():
        graph[part_of(module)] |= imported_parts(module, tree) - {part_of(module)}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == DEPTH.keys()


def test_no_import_runs_in_a_circle():
    graph = {module: imported_modules(module) for module in TREES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == TREES.keys()


def test_no_layer_names_a_higher_ones_patch():
    """`listing.NEEDS_FROM_ABOVE` is for such a need."""
    assert findings(higher_patches, TREES) == {}


def test_the_scheduler_and_the_ranks_name_no_connector():
    """`engine/traits.py` is for what they need to know of one."""
    trees = {module: tree for module, tree in TREES.items() if part_of(module) in ("scheduler", "ranks")}
    assert findings(named_connectors, trees) == {}


def test_every_probe_of_a_release_is_in_a_releases_file():
    assert findings(release_probes, in_a_server(but="runtime")) == {}


def test_only_an_adapter_wraps_for_good():
    assert findings(lasting_wraps, in_a_server(but="runtime")) == {}


def test_every_thread_socket_and_file_of_a_server_is_declared():
    assert findings(undeclared_resources, in_a_server()) == {}, "mend RESOURCES in tools/resources.py"
    assert {f"kv_patches.{each.module}" for each in RESOURCES} <= TREES.keys()
    assert {name for each in RESOURCES for name in each.patches} <= HOMES.keys()
    assert "process" not in {each.kind for each in RESOURCES}, "the page says that the package starts none"


def test_every_added_field_is_in_the_register_with_its_meaning():
    assert findings(unregistered_fields, in_a_server(but="runtime")) == {}
    _, *register = TREES["kv_patches.engine.added_fields"].body
    assert [type(node) for node in register] == [ast.Assign, ast.Expr] * (len(register) // 2)


def test_only_the_runtime_wraps_through_wrapt_or_keeps_attributes_of_its_own():
    assert findings(own_ways_to_wrap, modules_outside("runtime")) == {}


def test_every_name_that_a_patch_probes_is_in_a_seam_or_a_sign():
    assert findings(undeclared_probes, modules_outside("runtime", "verify", "cli")) == {}


def test_one_driver_ends_a_schedulers_steps_by_hand():
    harnesses = {module: tree for module, tree in TREES.items() if part_of(module) == "verify"}
    tests = {str(file): ast.parse(file.read_bytes()) for file in ROOT.glob("tests/ut/**/*.py")}
    assert list(findings(ends_of_steps, harnesses | tests)) == ["kv_patches.verify.harness.driver"]


def test_the_listing_has_each_declared_patch_under_its_own_name_and_engine():
    assert [(patch.name, patch.engine) for patch in CATALOGUE.patches] == [
        (name, engine) for name, (engine, _) in HOMES.items()
    ]
    declared = {
        f"{module.partition('.')[2]}:{node.targets[0].id}".removesuffix(":PATCH")
        for module, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.Assign) and re.match(r"(Patch|rule|declare)\(", ast.unparse(node.value))
    }
    assert declared <= {home for _, home in HOMES.values()}


def test_every_patch_says_what_it_changes_for_a_request_that_has_no_fault():
    assert WITHOUT_A_FAULT.keys() == HOMES.keys(), "give each patch one sentence in kv_patches/cli/effects.py"
    assert HOMES.keys() >= BACKPORTS_WITHOUT_A_LINK


def test_no_two_classes_share_a_name():
    assert shared_class_names(TREES) == {}


def test_a_private_or_nested_class_does_not_hide_a_shared_name():
    trees = {"one": ast.parse("class Plan: ..."), "other": ast.parse("def f():\n class _Plan: ...")}
    assert shared_class_names(trees) == {"Plan": ["one", "other"]}


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (imports_upwards, "from kv_patches.connectors.nixl import failures"),
        (imports_upwards, "def late():\n from kv_patches import verify"),
        (imports_upwards, "from ..omni import standalone"),
        (imports_upwards, "import kv_patches.catalogue"),
        (higher_patches, "needs = ('worker.rank-count', 'worker.nixl-leases')"),
        (named_connectors, "is_kind(connector, 'NixlConnector')"),
        (named_connectors, "if 'OffloadingConnector' in name: pass"),
        (release_probes, "ROW = WORKER.wrap('step', rule, when=release(VLLM, '>=0.30'))"),
        (release_probes, "NEW = ~defines('vllm.core:Core.step')"),
        (release_probes, "hasattr(worker, 'renamed')"),
        (release_probes, "getattr(worker, 'renamed', None)"),
        (release_probes, "'renamed' in vars(worker)"),
        (lasting_wraps, "def f(core): wrap(core, 'step', g)"),
        (lasting_wraps, "def f(core): add_rule(core, 'step', g, (0, 0))"),
        (lasting_wraps, "ROWS = ()"),
        (lasting_wraps, "HOOK = Hook('vllm.core', apply, ())"),
        (unregistered_fields, "params['kv_patches_new'] = 1"),
        (unregistered_fields, "metadata.kv_patches_new = 1"),
        (undeclared_resources, "threading.Thread(target=f).start()"),
        (undeclared_resources, "pool = ThreadPoolExecutor(4)"),
        (undeclared_resources, "context.socket(zmq.REQ)"),
        (undeclared_resources, "open(path, 'w')"),
        (undeclared_resources, "subprocess.run(['ls'])"),
        (own_ways_to_wrap, "wrapt.wrap_function_wrapper(cls, 'step', wrapper)"),
        (own_ways_to_wrap, "from wrapt import patch_function_wrapper"),
        (own_ways_to_wrap, "cls.step = wrapt.FunctionWrapper(cls.step, wrapper)"),
        (own_ways_to_wrap, "@wrapt.decorator\ndef wrapper(): pass"),
        (own_ways_to_wrap, "worker._kv_patches_seen = set()"),
        (own_ways_to_wrap, "vars(worker).setdefault('_kv_patches_seen', set())"),
        (undeclared_probes, "hasattr(worker, 'renamed')"),
        (undeclared_probes, "NAME = 'renamed'\ngetattr(worker, NAME, None)"),
        (undeclared_probes, "vars(worker).get('renamed')"),
        (undeclared_probes, "'renamed' in vars(worker)"),
        (undeclared_probes, "def f():\n for name in ('schedule', 'renamed'): wrap(core, name, g)"),
        (undeclared_probes, "def f():\n for name, g in {'renamed': h}.items(): wrap(core, name, g)"),
        (undeclared_probes, "def f(core, name): wrap(core, name, g)\nf(core, 'renamed')"),
    ],
)
def test_each_check_catches_what_it_is_for(check, code):
    assert len(check("kv_patches.scheduler.example", ast.parse(code))) == 1
