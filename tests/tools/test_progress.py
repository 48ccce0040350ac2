import subprocess

import pytest

from tools.progress import Progress


@pytest.fixture
def steps_run(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path / "checkout"], check=True)
    (tmp_path / "checkout/code.py").write_text("a = 1")

    def run():
        progress, ran = Progress(tmp_path / "checkout", tmp_path / "progress"), []
        for step, failures in (("passes", []), ("fails", ["why"])):
            assert progress.run(step, lambda step=step, found=failures: ran.append(step) or found) == failures
        return ran

    return run


def test_only_what_has_not_passed_runs_again_although_the_manual_has_changed(steps_run, tmp_path):
    assert steps_run() == ["passes", "fails"]
    (tmp_path / "checkout/support.md").write_text("a table")
    assert steps_run() == ["fails"]


def test_everything_runs_again_after_a_change_to_the_code(steps_run, tmp_path):
    steps_run()
    (tmp_path / "checkout/code.py").write_text("a = 2")
    assert steps_run() == ["passes", "fails"]
