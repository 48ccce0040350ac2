"""A vendor's build gives every method of the scheduler and its cache manager one more argument."""

import ast
import importlib.util
import json

import pytest

from tests.ut.builds import edited_vllm, python

PATCHES = ("scheduler.stale-output", "scheduler.kv-delivery", "worker.block-ownership", "worker.failed-loads")
CLASSES = {
    "v1/core/sched/scheduler.py": "Scheduler",
    "v1/core/sched/async_scheduler.py": "AsyncScheduler",
    "v1/core/kv_cache_manager.py": "KVCacheManager",
}
CALLERS = ("self", "super()", "self.scheduler", "self.kv_cache_manager")


def add_the_argument(package):
    """Returns how many calls pass it."""
    trees = {file: ast.parse((package / file).read_text()) for file in (*CLASSES, "v1/engine/core.py")}
    classes = {
        file: node
        for file, name in CLASSES.items()
        for node in trees[file].body
        if name == vars(node).get("name")
    }
    methods = [
        node
        for cls in classes.values()
        for node in cls.body
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.name.startswith("__")
    ]
    for method in methods:
        method.args.kwonlyargs.append(ast.arg("vendor"))
        method.args.kw_defaults.append(ast.Constant(None))
    names, calls = {method.name for method in methods}, 0
    for file, tree in trees.items():
        callers = CALLERS if file in classes else ("self.scheduler",)
        for node in ast.walk(classes.get(file, tree)):
            match node:
                case ast.Call(ast.Attribute(owner, name)) if name in names and ast.unparse(owner) in callers:
                    node.keywords.append(ast.keyword("vendor", ast.Constant(True)))
                    calls += 1
        (package / file).unlink()  # It is a link to the installed file.
        (package / file).write_text(ast.unparse(tree))
    return calls


@pytest.mark.slow
@pytest.mark.patch(*PATCHES)
def test_a_build_that_adds_an_optional_argument_is_served(tmp_path):
    if any(map(importlib.util.find_spec, ("vllm_ascend", "vllm_omni"))):
        pytest.skip("their schedulers would need the argument too")
    edited_vllm(tmp_path)
    assert add_the_argument(tmp_path / "vllm") > 50
    done = python("-m", "kv_patches.verify.child", "1", *PATCHES, path=[tmp_path], KV_PATCHES="1")
    outcomes = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('["')]
    assert [result for result, _ in outcomes] == ["ok"] * len(PATCHES), (outcomes, done.stderr[-2000:])
