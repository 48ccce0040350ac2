"""A change in one connector, in fresh processes on a toy engine."""

import pytest

from tests.ut.builds import edited_vllm, python, toy_build

CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
FACTORY = """
class KVConnectorFactory:
    @classmethod
    def create_connector(cls, connector):
        return connector
"""
CONNECTOR = "class Connector:\n def load(self): pass\n"
# `shared` needs `store`, and `both` has a hook in two connectors.
SERVER = f"""
import importlib, sys
from types import SimpleNamespace
from kv_patches.runtime import VLLM, Hook, Patch
from kv_patches.runtime.activation import activate
from kv_patches.runtime.selection import Catalogue

def patch(name, *modules, **fields):
    def hook(module):
        def apply(imported):
            print(name, "landed in", module)
        seams = ("Connector.load()",) if module != "core" else ()
        return Hook("vllm.core" if module == "core" else "{CONNECTORS}.v1." + module, apply, seams)
    return Patch("toy." + name, "", (), VLLM, "", (), {{}}, tuple(map(hook, modules)), **fields)

activate(Catalogue((
    patch("shared", "core", needs=("toy.store",)),
    patch("store", "mooncake_store", connector="MooncakeStoreConnector"),
    patch("both", "nixl", "mooncake", connector="NixlConnector", other_connectors=("MooncakeConnector",)),
)), sys.argv[1])
import vllm.core
from {CONNECTORS}.factory import KVConnectorFactory

def build(module, *children):
    connector = importlib.import_module("{CONNECTORS}.v1." + module).Connector()
    connector._connectors, connector.build_connector_meta = list(map(build, children)), None
    if module == "moved":
        connector._kv_transfer_config = SimpleNamespace(kv_connector="MooncakeConnector")
    return connector

for module in ("nixl", "mooncake_store"):
    importlib.import_module("{CONNECTORS}.v1." + module)
KVConnectorFactory.create_connector(build(*sys.argv[2:]))
"""
DRIFTS = {
    "in the source": CONNECTOR.replace("load", "fetch"),
    "after import": f"{CONNECTOR}del Connector.load",
}


@pytest.fixture
def start(tmp_path):
    def start(*server, value="1", factory=FACTORY, **changed):
        toy_build(tmp_path, core="")
        folder = tmp_path / CONNECTORS.replace(".", "/")
        (folder / "v1").mkdir(parents=True, exist_ok=True)
        (folder / "factory.py").write_text(factory)
        modules = dict.fromkeys(("nixl", "mooncake", "mooncake_store", "multi_connector"), CONNECTOR)
        for name, text in (modules | changed).items():
            if text:
                (folder / f"v1/{name}.py").write_text(text)
        return python("-c", SERVER, value, *server, path=[tmp_path])

    return start


@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
@pytest.mark.parametrize("changed", ["mooncake", "mooncake_store"])
def test_a_server_with_another_connector_starts_with_all_of_its_own_patches(start, changed, drift):
    done = start("nixl", **{changed: drift})
    assert done.returncode == 0, done.stderr
    assert {"shared landed in core", "both landed in nixl"} <= set(done.stdout.splitlines())


@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
@pytest.mark.parametrize("server", ["mooncake", "multi_connector nixl mooncake"])
def test_a_server_that_uses_the_connector_is_refused_and_the_remedy_works(start, server, drift):
    refused = start(*server.split(), mooncake=drift).stderr
    assert "StartupRefused: toy.both is incompatible" in refused
    assert "only a server that uses MooncakeConnector" in refused
    remedy = refused.strip().rpartition("KV_PATCHES=")[2]
    assert start(*server.split(), value=remedy, mooncake=drift).returncode == 0


@pytest.mark.parametrize("drift", DRIFTS.values(), ids=DRIFTS)
def test_a_left_out_patch_that_another_needs_still_stops_a_server_with_its_connector(start, drift):
    refused = start("mooncake_store", value="toy.shared", mooncake_store=drift).stderr
    assert "toy.store is needed by toy.shared" in refused.rpartition("StartupRefused")[2]


def test_a_connector_whose_module_has_moved_is_known_by_its_name_in_the_config(start):
    assert "StartupRefused: toy.both" in start("moved", mooncake=None, moved=CONNECTOR).stderr


def test_every_server_is_refused_if_the_build_does_not_show_its_connectors(start):
    done = start("nixl", factory=FACTORY.replace("create_", "make_"), mooncake=DRIFTS["in the source"])
    assert "StartupRefused: toy.both" in done.stderr


REAL_SERVER = """
from kv_patches.verify.harness import host
host.prepare()
from kv_patches.verify.harness import jobs, peer, simulation
simulation.simulate(simulation.Setup(transfer=peer.transfer()), jobs.job("a", 5, 2))
print("served")
from kv_patches.verify.worker import nixl_leases
nixl_leases.reproduce()
"""


@pytest.mark.slow
@pytest.mark.patch("worker.nixl-leases", "scheduler.stale-output")
def test_a_change_in_the_real_nixl_worker_stops_only_a_nixl_server(tmp_path):
    file = "distributed/kv_transfer/kv_connector/v1/nixl/pull_worker.py"
    edited_vllm(tmp_path, file, "_read_blocks_for_req", "_read_request")
    done = python("-c", REAL_SERVER, path=[tmp_path], KV_PATCHES="1")
    assert "served" in done.stdout, done.stderr[-2000:]
    assert "only a server that uses NixlConnector" in done.stderr.rpartition("StartupRefused")[2]
