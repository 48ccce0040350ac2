"""Whether a patch can be the cure for a log's server, by its release and by the patches that it runs."""

from packaging.version import Version

from kv_patches import VARIABLE
from kv_patches.catalogue import CATALOGUE
from kv_patches.cli.logs.origin import Facts
from kv_patches.runtime import Patch
from kv_patches.runtime.engines import within
from kv_patches.runtime.errors import StartupRefused

_ELSEWHERE = "If the fix belongs on another server, check that one."


def objection(patch: Patch, facts: Facts) -> str | None:
    """Why turning the patch on will not help this log's server. None if it may."""
    if patch.name in facts.applied:
        return (
            f"This log's server has the patch. {_ELSEWHERE} "
            "Otherwise the line shows an event that the patch handles, or has another cause"
        )
    if facts.version and not _takes(patch, facts.version):
        return (
            f"This log is from vllm {facts.release}, which does not take the patch. "
            "Unless a peer runs another release, the line has another cause"
        )
    if facts.lists_patches and not _is_left_out(patch, facts):
        return (
            "This log's server has kv-patches on, and the patch does not act in it. "
            f"`kv-patches status {patch.name}` there says why. {_ELSEWHERE}"
        )
    return None


def for_patch(patch: Patch, facts: Facts, is_aftermath: bool) -> str:
    if found := objection(patch, facts):
        return found
    if _is_left_out(patch, facts):
        switch = f"adding {patch.name} to this server's {VARIABLE}={facts.selection}"
    elif facts.has_package:
        return (
            "kv-patches is on in this log's server, and the log does not show with which patches. "
            f"Run `kv-patches status {patch.name}` there, or give the log from its start. {_ELSEWHERE}"
        )
    else:
        switch = f"{VARIABLE}=1"
    verify = f"`kv-patches verify {patch.name}` shows whether that build has the fault. If it has, {switch}"
    if is_aftermath:
        return (
            f"{verify} mends what the engine does after a failed transfer. No patch makes the transfer "
            "succeed: look for its cause in the lines before this one, and in the peer's log"
        )
    return f"{verify} fixes it"


def _takes(patch: Patch, release: Version) -> bool:
    """vllm-ascend and vllm-omni number their releases as the vLLM that they run on.

    A release that the matrix skips may take the patch if its neighbour on either side does.
    """
    matrix = {Version(Version(name).base_version): name for name in patch.engine.releases}
    before = max((each for each in matrix if each <= release), default=None)
    after = min((each for each in matrix if each >= release), default=None)
    neighbours = [matrix[each] for each in (before, after) if each]
    return within(release, patch.offered) and any(name in patch.tested for name in neighbours)


def _is_left_out(patch: Patch, facts: Facts) -> bool:
    try:
        return facts.selection is not None and not CATALOGUE.select(facts.selection).includes(patch)
    except StartupRefused:
        return False  # The value names a patch of another version.
