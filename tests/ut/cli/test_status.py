import pytest

from kv_patches.catalogue import CATALOGUE
from tests.ut.builds import command_json, edited_vllm, python, set_version

pytest.importorskip("vllm")


def states(report):
    return {patch["name"]: patch["state"] for patch in report["patches"]}


def test_on_it_reports_the_engines_and_each_patch():
    code, report = command_json("status", KV_PATCHES="all,-scheduler.reused-id")
    assert (code, report["problems"]) == (0, [])
    assert report["engines"]["vllm"]
    assert states(report)["scheduler.reused-id"] == "disabled"
    assert "applied" in states(report).values()


def test_rows_stand_under_their_connector_with_their_symptom():
    shown = python("-m", "kv_patches.cli", "status", "nixl", KV_PATCHES="1").stdout
    _, shared, own = shown.split("\n\n")[:3]
    assert shared.startswith("Any connector (vllm)")
    assert CATALOGUE["scheduler.kv-delivery"].symptom in shared
    assert own.startswith("NixlConnector")
    assert "worker.mooncake-failures" not in shown
    assert "needs it" not in shown


def test_it_says_where_each_patch_comes_from_and_what_it_changes_without_a_fault():
    shown = python(
        "-m", "kv_patches.cli", "status", "scheduler.kv-delivery", "worker.observer", COLUMNS="400"
    )
    assert "A backport. For a request with no fault: If a producer preempts it" in shown.stdout
    assert "Our own. For a request with no fault: Nothing." in shown.stdout


def test_under_observe_nothing_runs_but_the_patches_that_watch():
    code, report = command_json("status", KV_PATCHES="observe")
    running = [
        each for each in report["patches"] if each["state"] == "applied" or "still runs" in each["reason"]
    ]
    assert (code, [each["name"] for each in running]) == (0, ["worker.observer", "worker.kv-checksum"])
    assert (running[0]["backport"], running[0]["without_a_fault"]) == (False, "Nothing.")


def test_off_it_says_what_turning_on_would_do():
    code, report = command_json("status")
    assert (code, report["enabled"]) == (0, False)
    assert set(states(report).values()) <= {"disabled", "not installed"}
    assert any("it would be applied" in patch["reason"] for patch in report["patches"])


@pytest.mark.parametrize(
    ("plugins", "remedy"),
    [("ascend", "ascend,kv_patches"), ("", "kv_patches"), ("ascend, kv_patches", "ascend,kv_patches")],
)
def test_a_plugin_list_that_leaves_it_out_is_caught(plugins, remedy):
    code, report = command_json("status", KV_PATCHES="1", VLLM_PLUGINS=plugins)
    assert code == 1
    assert report["problems"][0].endswith(f"Set VLLM_PLUGINS={remedy}")


def test_a_plugin_list_that_names_it_is_fine():
    assert command_json("status", KV_PATCHES="1", VLLM_PLUGINS="ascend,kv_patches")[0] == 0


def test_a_bad_value_is_shown_as_typed():
    done = python("-m", "kv_patches.cli", "status", KV_PATCHES="[/bold]:smile:")
    assert done.returncode == 1
    assert "'[/bold]:smile:' is not the name of a patch" in done.stdout


@pytest.mark.patch("scheduler.reused-id")
def test_a_build_with_no_version_gets_the_same_patches(tmp_path):
    set_version(tmp_path, "0.1.dev1+gabc")
    code, report = command_json("status", path=[tmp_path], KV_PATCHES="1")
    assert code == 0
    assert states(report) == states(command_json("status", KV_PATCHES="1")[1])
    assert {patch["untested"] for patch in report["patches"] if patch["name"] == "scheduler.reused-id"} == {
        True
    }


@pytest.mark.patch("scheduler.reused-id")
def test_a_moved_module_is_incompatible(tmp_path):
    edited_vllm(tmp_path, "v1/core/sched/scheduler.py")
    code, report = command_json("status", path=[tmp_path], KV_PATCHES="1")
    assert (code, states(report)["scheduler.reused-id"]) == (1, "incompatible")
