"""The matrix's and the backport report's judgement of what `verify` showed."""

import dataclasses

import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime import VLLM, Cure
from tools import backport, cures, environments, support


def entry(state, verdict, off="fault", **more):
    outcomes = {"off": {"result": off}, "on": {"detail": "still wrong"}}
    return {"name": "toy.fault", "state": state, "reason": "why", "verdict": verdict, **outcomes, **more}


@pytest.mark.parametrize(
    ("state", "verdict", "cell"),
    [
        ("applied", "fixed", "fixed"),
        ("not needed", "not needed", "not needed"),
        ("unsupported", "not checked", "unsupported"),
        ("applied", "not reproduced", None),
        ("applied", "not checked", None),
        ("not needed", "fault remains", None),
        ("not needed", "fixed", None),
        ("incompatible", "fault remains", None),
    ],
)
def test_a_patch_must_apply_exactly_where_its_fault_shows(state, verdict, cell):
    assert support.cell(entry(state, verdict)) == cell
    assert bool(support.problems({"patches": [entry(state, verdict)]})) == (cell is None)


def test_a_moved_seam_is_reported_with_its_old_and_new_signature():
    moved = entry("incompatible", "fault remains", seams=[{"expected": "f(a)", "found": "f(b, c)"}])
    assert backport.findings(moved) == ("there", "moved", "-", "was f(a)\nnow f(b, c)")


@pytest.mark.parametrize(
    ("patch", "work"),
    [
        (entry("applied", "fixed"), ""),
        (entry("applied", "fixed", unoffered=True), "widen `offered`"),
        (entry("applied", "not reproduced", off="ok"), "add a sign to `not_needed`"),
        (entry("applied", "fault remains"), "still wrong"),
        (entry("not needed", "fault remains"), "a sign holds wrongly: why"),
    ],
)
def test_the_backport_report_says_what_is_left_to_do(patch, work):
    assert backport.findings(patch)[3] == work


def fault(name, last_seen, *upstream):
    tested = VLLM.tested(f"<={last_seen}")
    return dataclasses.replace(
        CATALOGUE["scheduler.kv-delivery"], name=name, tested=tested, upstream=upstream
    )


def test_the_backport_report_ends_with_the_cures_and_names_the_faults_that_have_none():
    newest = VLLM.releases[-1]
    faults = [
        fault("cured", "0.26.0", Cure("vllm/pull/100"), "vllm/pull/7"),
        fault("cured-too", "0.23.0", Cure("vllm/pull/100"), Cure("vllm/pull/99")),
        fault("cured-in-part", newest, Cure("vllm/pull/101"), "vllm/issues/8"),
        fault("gone", "0.26.0", "vllm/pull/9"),
        fault("open", newest),
    ]
    assert "\n".join(cures.report(faults)).splitlines() == [
        "",
        "Upstream has not cured these faults. Its newest release in the matrix has them:",
        f"  cured-in-part (vllm {newest})",
        "      vllm/issues/8",
        f"  open (vllm {newest})",
        "",
        "Upstream has cured these, and the pull request is not known. Compare the two releases:",
        "  gone: in vllm 0.26.0, not in 0.27.1",
        "",
        "These pull requests cure faults of this build:",
        "  vllm/pull/99",
        "      cured-too",
        "  vllm/pull/100",
        "      cured",
        "      cured-too",
        "  vllm/pull/101",
        "      cured-in-part (in part, or in no release yet)",
    ]


def test_the_backport_report_recommends_nothing_for_a_fault_that_the_build_lacks(mocker, capsys):
    shown = [
        {**entry("applied", "fixed"), "name": "scheduler.kv-delivery"},
        {**entry("not needed", "not needed", off="ok"), "name": "worker.deferred-free"},
    ]
    mocker.patch.object(backport, "set_up")
    mocker.patch.object(support, "verify", return_value={"patches": shown})
    assert backport.main(["0.26.0"]) == 0
    recommended = capsys.readouterr().out.partition("faults of this build:")[2].split()
    assert recommended == ["https://github.com/vllm-project/vllm/pull/50297", "scheduler.kv-delivery"]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("0.26", "vllm-0.26.0"),
        (" v0.10.1.1 ", "vllm-0.10.1.1"),
        ("vLLM==0.27.1", "vllm-0.27.1"),
        ("vllm-ascend 0.26.0RC1", "ascend-0.26.0rc1"),
        ("omni-0.18.0", "omni-0.18.0"),
    ],
)
def test_a_release_may_be_typed_in_any_usual_way(typed, name):
    assert environments.environment_name(typed) == name


def test_anything_else_is_refused():
    with pytest.raises(SystemExit, match="is not a release"):
        environments.environment_name("../latest")


@pytest.mark.parametrize(("used_gb", "left"), [(39, {"vllm-0.18.0", "vllm-0.26.0"}), (41, {"vllm-0.26.0"})])
def test_a_full_cache_loses_only_what_make_test_does_not_need(tmp_path, mocker, used_gb, left):
    for name in ("vllm-0.18.0", "vllm-0.26.0"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "requirements.stamp").touch()
    mocker.patch.object(environments, "CACHE", tmp_path)
    mocker.patch.object(environments, "uv")
    mocker.patch("subprocess.check_output", return_value=b"%d\t." % (used_gb * 1e9 / 1024))
    environments.make_room("vllm-0.23.0")
    assert {folder.name for folder in tmp_path.iterdir()} == left
