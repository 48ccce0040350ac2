from dataclasses import replace

import pytest

from kv_patches.runtime import ASCEND, VLLM, Hook, Patch, defines, mentions
from kv_patches.runtime.assessment import State, assess, refusal
from kv_patches.runtime.selection import Catalogue
from tests.ut.builds import toy_build

BASE = """
    class Base:
        def __init__(self):
            self.queue = []
        def inherited(self, request): ...
"""
CORE = """
    from .base import Base
    class Core(Base):
        limit: int = 1
        # the_fix is only named in this comment
        def step(self, batch, urgent=False): ...
"""


def patch(*seams, module="vllm.core"):
    return Patch(
        name="toy.fault",
        symptom="",
        upstream=(),
        engine=VLLM,
        offered=">=0.18",
        tested=("0.26.0",),
        not_needed={"it has the fix": mentions("vllm.core:Core", "the_fix")},
        hooks=(Hook(module, print, seams),),
    )


@pytest.fixture
def build(tmp_path):
    return toy_build(tmp_path, base=BASE, core=CORE)


@pytest.mark.parametrize(
    "seam",
    [
        "Core.step(batch)",
        "Core.step(batch, urgent)",
        "Core.step(...)",
        "Core.inherited(request)",
        "Core.queue",
        "Core.limit",
        "vllm.base:Base.queue",
        "Core.gone() | Core.step(batch)",
    ],
)
def test_a_seam_that_is_there_fits(build, seam):
    assert assess(patch(seam), build).state is State.APPLIED


@pytest.mark.parametrize(
    ("seam", "reason"),
    [
        ("Core.gone", "vllm.core:Core.gone is missing"),
        ("Core.step(output)", "Core.step(output) is now Core.step(batch, urgent=...)"),
        ("Core.step()", "is now Core.step(batch, urgent=...)"),
        ("Core.inherited(request, time)", "is now Core.inherited(request)"),
        ("Core.limit()", "not a function"),
        ("vllm.moved:Base", "vllm.moved:Base is missing"),
    ],
)
def test_a_seam_that_has_moved_is_named_with_what_is_there_now(build, seam, reason):
    found = assess(patch(seam), build)
    assert found.state is State.INCOMPATIBLE
    assert reason in found.reason


def test_a_module_that_has_moved_is_incompatible_and_not_pending_for_ever(build):
    assert assess(patch(module="vllm.moved"), build).state is State.INCOMPATIBLE


@pytest.mark.parametrize(
    ("version", "state", "untested"),
    [
        ("0.26.0", State.APPLIED, False),
        ("0.26.0+cu129", State.APPLIED, False),
        ("0.26.1.dev3+g1a2b3c", State.APPLIED, True),
        ("0.18.0rc1", State.APPLIED, True),
        ("0.1.dev1+gabc", State.APPLIED, True),
        ("vendor-7", State.APPLIED, True),
        ("0.10.0", State.UNSUPPORTED, False),
    ],
)
def test_the_version_decides_only_what_the_code_cannot(tmp_path, version, state, untested):
    found = assess(patch("Core"), toy_build(tmp_path, version, base=BASE, core=CORE))
    assert (found.state, found.untested) == (state, untested)


def test_a_cherry_picked_fix_counts_whatever_the_version(tmp_path):
    fixed = toy_build(tmp_path, base=BASE, core=CORE.replace("limit", "the_fix"))
    assert assess(patch("Core.gone"), fixed).state is State.NOT_NEEDED


def test_a_patch_for_an_absent_engine_is_not_installed(build):
    assert assess(replace(patch(), engine=ASCEND), build).state is State.NOT_INSTALLED


def test_an_unsupported_patch_stops_start_up_only_when_it_is_named(tmp_path):
    old = [assess(patch(), toy_build(tmp_path, "0.10.0", base=BASE, core=CORE))]
    catalogue = Catalogue((patch(),))
    assert refusal(old, catalogue.select("1"), ()) is None
    assert "toy.fault is unsupported" in refusal(old, catalogue.select("toy.fault"), ())


@pytest.mark.parametrize(("seam", "hooks"), [("Core", 1), ("Core.gone", 0)])
def test_a_feature_that_does_not_fit_gets_only_what_fits_of_its_fallback(build, seam, hooks):
    fallback = (Hook("vllm.core", print, (seam,)),)
    feature = replace(
        patch("Core.gone"), unsupported={"moved": ~defines("vllm.core:Core.gone")}, fallback=fallback
    )
    found = assess(feature, build)
    assert (found.state, found.reason, len(found.hooks)) == (State.UNSUPPORTED, "moved", hooks)
