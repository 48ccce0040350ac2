"""`make test` and the matrix run the whole of `verify`. These are its ways to fail."""

import json

import pytest

from kv_patches import cli
from kv_patches.runtime import OMNI, VLLM
from kv_patches.runtime.assessment import Assessment, State
from kv_patches.runtime.build import Build
from kv_patches.runtime.source import Source
from kv_patches.verify.outcome import Check, Outcome, Result
from tests.ut.builds import command_json, edited_vllm, python


def test_an_unknown_name_is_refused():
    done = python("-m", "kv_patches.cli", "verify", "stale-output")
    assert done.returncode == 2
    assert "Did you mean 'scheduler.stale-output'?" in done.stderr


def test_checking_nothing_is_a_failure():
    code, report = command_json("verify", "scheduler,-scheduler")
    assert (code, report["ok"]) == (1, False)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("omni.standalone", "feature added"),
        ("omni.spinning-sender", "speed-up gained"),
        ("scheduler.reused-id", "fixed"),
    ],
)
def test_only_a_fault_is_called_fixed_except_in_json(mocker, capsys, name, words):
    def check(assessments, log):
        [patch] = (each.patch for each in assessments)
        yield Check(Assessment(patch, State.APPLIED, ""), Outcome(Result.FAULT, ""), Outcome(Result.OK, ""))

    mocker.patch.object(Build, "installed", return_value=Build({VLLM: "0.26.0", OMNI: "0.26.0"}, Source({})))
    mocker.patch("kv_patches.verify.runner.check", check)
    assert cli.main(["verify", name]) == 0
    shown = capsys.readouterr().out
    assert f"{name}: {words}\n" in shown
    assert shown.endswith(f"1 {words}.\n")
    assert cli.main(["verify", name, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["summary"], report["patches"][0]["verdict"]) == ("1 fixed.", "fixed")


@pytest.mark.slow
@pytest.mark.patch("scheduler.stale-output")
def test_a_fault_that_remains_is_a_failure(tmp_path):
    """The build shows the sign of upstream's fix, but does not have the fix."""
    line = "        sampled_token_ids = model_runner_output.sampled_token_ids\n"
    edited_vllm(tmp_path, "v1/core/sched/scheduler.py", line, f"{line}        num_stale_output_tokens = 0\n")
    code, report = command_json("verify", "scheduler.stale-output", path=[tmp_path])
    [patch] = report["patches"]
    assert (code, patch["state"], patch["verdict"]) == (1, "not needed", "fault remains")
