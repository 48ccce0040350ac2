import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import main, names
from kv_patches.runtime import ASCEND, VLLM
from kv_patches.runtime.build import Build
from kv_patches.runtime.source import Source


def selected(*given, engines=(VLLM,)):
    selection = names.select(given, Build(dict.fromkeys(engines, "0.26.0"), Source({})))
    return {patch.name for patch in CATALOGUE.patches if selection.includes(patch)}


def test_a_connector_brings_its_own_patches_and_those_for_any_connector():
    assert {"worker.nixl-failures", "scheduler.kv-delivery", "worker.block-ownership"} <= selected("nixl")
    assert not {"worker.mooncake-failures", "worker.ascend-reports", "omni.shm-read"} & selected("nixl")
    assert "worker.ascend-reports" in selected("ascend-mooncake", engines=(VLLM, ASCEND))


@pytest.mark.parametrize("typed", ["NIXL", " nixl, ", "NixlConnector", "nixl_connector", "'nixl'"])
def test_a_connector_may_be_typed_as_in_a_config(typed):
    assert selected(typed) == selected("nixl")


def test_connectors_of_the_same_name_in_two_engines_stay_apart():
    assert "omni.store-soft-pin" in selected("omni-store")
    assert not {"worker.store-saves", "scheduler.kv-delivery"} & selected("omni-store")
    assert "dcp.block-mapping" not in selected("MooncakeConnector")


def test_a_connector_mixes_with_patches_areas_and_removals():
    assert selected("nixl", "omni.shm-read") == selected("nixl") | {"omni.shm-read"}
    assert selected("nixl,-scheduler") == selected("nixl") - selected("scheduler")
    assert "worker.nixl-failures" not in selected("all,-nixl")
    assert "scheduler.kv-delivery" in selected("all,-nixl")


def test_every_declared_connector_is_a_known_one():
    for patch in CATALOGUE.patches:
        assert len(names.connectors_of(patch)) == len(patch.connectors), patch.name


@pytest.mark.parametrize("command", ["status", "verify"])
def test_an_unknown_name_is_refused_with_the_connectors(command, capsys):
    assert main([command, "nixel"]) == 2
    assert "takes a connector: nixl, mooncake" in capsys.readouterr().err
