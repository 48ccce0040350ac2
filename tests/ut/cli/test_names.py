import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import main


def selected(*given):
    selection = CATALOGUE.select(",".join(given))
    return {patch.name for patch in CATALOGUE.patches if selection.includes(patch)}


def test_a_connector_brings_its_own_patches_and_those_for_any_connector():
    assert {"worker.nixl-failures", "scheduler.kv-delivery", "worker.block-ownership"} <= selected("nixl")
    assert not {"worker.mooncake-failures", "omni.shm-read"} & selected("nixl")
    assert "worker.ascend-reports" in selected("ascend-mooncake")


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


def test_removing_a_connector_keeps_a_patch_that_another_has_too():
    assert "worker.window-hand-off" in selected("-mooncake")
    assert "worker.window-hand-off" not in selected("-mooncake,-nixl")


def test_a_patchs_own_name_beats_its_connector():
    assert selected("-nixl,worker.nixl-blocks") == {"worker.nixl-blocks"}


def test_every_declared_connector_is_a_known_one():
    for patch in CATALOGUE.patches:
        assert len(patch.known_connectors) == len(patch.connectors), patch.name


@pytest.mark.parametrize("command", ["status", "verify"])
def test_an_unknown_name_is_refused_with_the_connectors(command, capsys):
    assert main([command, "nixel"]) == 2
    message = capsys.readouterr().err
    assert "Did you mean 'nixl'?" in message
    assert "connectors are nixl, mooncake" in message
