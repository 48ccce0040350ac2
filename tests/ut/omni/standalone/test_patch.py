"""On builds whose seams differ, made up here as source files."""

import pytest

from kv_patches.omni.standalone import releases
from kv_patches.omni.standalone.adapter import PATCH, refusal
from kv_patches.runtime import OMNI
from kv_patches.runtime.assessment import State, assess
from kv_patches.runtime.build import Build
from kv_patches.runtime.source import Source

COMMAND = "class OmniServeCommand:\n    def validate(self, args): ...\n"


def build(folder, command):
    files = {
        "vllm_omni/entrypoints/cli/serve.py": command,
        "vllm/utils/argparse_utils.py": "class FlexibleArgumentParser: ...",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    return Build({OMNI: "0.1.dev1+gabc"}, Source({name: folder / name for name in ("vllm", "vllm_omni")}))


@pytest.mark.parametrize(("command", "hooks"), [(COMMAND, {releases.COMMAND}), ("class Moved: ...", set())])
def test_moved_seams_refuse_standalone_but_never_stop_start_up(tmp_path, command, hooks):
    moved = build(tmp_path, command)
    assessment = assess(PATCH, moved)
    assert assessment.state is State.UNSUPPORTED
    assert {hook.module for hook in assessment.hooks} == hooks
    assert "not supported on vllm-omni 0.1.dev1+gabc" in refusal(moved)
    assert "is missing" in refusal(moved)


def test_a_build_with_the_flag_of_its_own_is_left_alone(tmp_path):
    own = build(tmp_path, COMMAND + "group.add_argument('--standalone')")
    assert assess(PATCH, own).state is State.NOT_NEEDED


def test_the_tested_release_is_supported():
    installed = Build.installed()
    if installed.versions.get(OMNI) not in PATCH.tested:
        pytest.skip("standalone stages are not tested on this release")
    assert refusal(installed) is None
