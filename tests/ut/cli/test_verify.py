"""`make test` and the matrix run the whole of `verify`. These are its ways to fail."""

import pytest

from tests.ut.builds import command_json, edited_vllm, python


def test_an_unknown_name_is_refused():
    done = python("-m", "kv_patches.cli", "verify", "stale-output")
    assert done.returncode == 2
    assert "Did you mean 'scheduler.stale-output'?" in done.stderr


def test_checking_nothing_is_a_failure():
    code, report = command_json("verify", "scheduler,-scheduler")
    assert (code, report["ok"]) == (1, False)


@pytest.mark.slow
@pytest.mark.patch("scheduler.stale-output")
def test_a_fault_that_remains_is_a_failure(tmp_path):
    """The build shows the sign of upstream's fix, but does not have the fix."""
    line = "        sampled_token_ids = model_runner_output.sampled_token_ids\n"
    edited_vllm(tmp_path, "v1/core/sched/scheduler.py", line, f"{line}        num_stale_output_tokens = 0\n")
    code, report = command_json("verify", "scheduler.stale-output", path=[tmp_path])
    [patch] = report["patches"]
    assert (code, patch["state"], patch["verdict"]) == (1, "not needed", "fault remains")
