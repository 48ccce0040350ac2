"""`kv_patches_active`, on a toy engine. The probe's end-to-end test reads it from real servers."""

import json

import pytest

from tests.ut.builds import python, toy_build

pytest.importorskip("prometheus_client")

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
FACTORY = """
class KVConnectorFactory:
    @classmethod
    def create_connector(cls, config, role):
        return config.connector
"""
SERVER = f"""
import json, sys
from types import SimpleNamespace
from prometheus_client import REGISTRY
from kv_patches.runtime import VLLM, Hook, Patch, activity
from kv_patches.runtime.activation import activate
from kv_patches.runtime.selection import Catalogue

def patch(name, module="vllm.core", **fields):
    hook = Hook(module, lambda module: None, ())
    return Patch("toy." + name, "", (), VLLM, "", (), {{}}, (hook,), **fields)

patches = (
    patch("any"),
    patch("unimported", "vllm.other"),
    patch("nixl", connector="NixlConnector"),
    patch("mooncake", connector="MooncakeConnector"),
    patch("store", connector="MooncakeStoreConnector"),
    patch("pipeline", active_if=activity.has_pipeline),
)
activate(Catalogue(patches), "1")
import vllm.core
from {CONNECTORS}.factory import KVConnectorFactory

def of(module):
    engines = type("Connector", (), dict(__module__="{CONNECTORS}.v1." + module))
    return type("Vendors", (engines,), dict(build_connector_meta=None))()

stages, first, *children = sys.argv[1:]
connector = of(first)
connector._connectors = list(map(of, children))
parallel = SimpleNamespace(pipeline_parallel_size=int(stages))
KVConnectorFactory.create_connector(SimpleNamespace(connector=connector, parallel_config=parallel), "worker")
print(json.dumps({{
    kind: [p.name[4:] for p in patches if REGISTRY.get_sample_value("kv_patches_" + kind, dict(patch=p.name))]
    for kind in ("applied", "active")
}}))
"""


@pytest.mark.parametrize(
    ("server", "active"),
    [
        ("1 nixl.connector", ["any", "nixl"]),
        ("2 mooncake.mooncake_connector", ["any", "mooncake", "pipeline"]),
        ("1 multi_connector nixl.connector mooncake.store.connector", ["any", "nixl", "store"]),
    ],
)
def test_only_a_patch_that_can_act_is_active_and_applied_keeps_its_meaning(tmp_path, server, active):
    toy_build(tmp_path, core="", other="")
    folder = tmp_path / CONNECTORS.replace(".", "/")
    folder.mkdir(parents=True)
    (folder / "factory.py").write_text(FACTORY)
    done = python("-c", SERVER, *server.split(), path=[tmp_path])
    assert done.returncode == 0, done.stderr
    applied = ["any", "nixl", "mooncake", "store", "pipeline"]
    assert json.loads(done.stdout) == {"applied": applied, "active": active}


def test_a_started_server_logs_one_line_with_the_patches_that_can_act_and_the_rules_they_need(tmp_path):
    toy_build(tmp_path, core="", other="")
    for module, text in {
        f"{CONNECTORS}.factory": FACTORY,
        "vllm.v1.engine.core": "class EngineCore:\n    _initialize_kv_caches = id\nenable_envs_cache = id",
    }.items():
        file = tmp_path / f"{module.replace('.', '/')}.py"
        file.parent.mkdir(parents=True)
        file.write_text(text)
    server = SERVER.replace('patch("any"),', 'patch("any", needs=("toy.needed",)), patch("needed"),')
    server = server.replace('"1")', '"toy.any,toy.unimported,toy.nixl,toy.mooncake")')
    start = "from vllm.v1.engine.core import EngineCore; EngineCore()"
    script = f"import logging; logging.basicConfig(level='INFO', format='%(message)s'){server}{start}"
    done = python("-c", script, "1", "nixl.connector", path=[tmp_path])
    assert done.stderr.splitlines()[1:] == [
        "kv-patches: can act in this server: toy.any, toy.nixl; and, since those need them: toy.needed"
    ]
