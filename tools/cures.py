"""What upstream has done about a build's faults, for a team that would rather mend its own branch."""

from collections.abc import Iterator, Sequence

from kv_patches.runtime import Cure, Patch


def of(patch: Patch) -> list[str]:
    return [link for link in patch.upstream if isinstance(link, Cure)]


def is_in_newest(patch: Patch) -> bool:
    """The matrix decides this, and no declaration of a cure can overrule it."""
    return not patch.tested or patch.engine.releases[-1] in patch.tested


def report(faults: Sequence[Patch]) -> Iterator[str]:
    """`faults` are the patches whose fault the build has."""
    sections = {
        "Upstream has not cured these faults. Its newest release in the matrix has them:": _remaining,
        "Upstream has cured these, and the pull request is not known. Compare the two releases:": _gone,
        "These pull requests cure faults of this build:": _pull_requests,
    }
    for title, section in sections.items():
        if lines := list(section(faults)):
            yield f"\n{title}"
            yield from (f"  {line}" for line in lines)


def _remaining(faults: Sequence[Patch]) -> Iterator[str]:
    for patch in filter(is_in_newest, faults):
        yield f"{patch.name} ({patch.engine.distribution} {patch.engine.releases[-1]})"
        yield from (f"    {link}" for link in patch.upstream if link not in of(patch))


def _gone(faults: Sequence[Patch]) -> Iterator[str]:
    for patch in faults:
        if not is_in_newest(patch) and not of(patch):
            engine, releases = patch.engine.distribution, patch.engine.releases
            last = max(map(releases.index, patch.tested))
            yield f"{patch.name}: in {engine} {releases[last]}, not in {releases[last + 1]}"


def _pull_requests(faults: Sequence[Patch]) -> Iterator[str]:
    def by_number(link: str) -> tuple[str, int]:
        repository, _, number = link.partition("/pull/")
        return repository, int(number)

    for link in sorted({link for patch in faults for link in of(patch)}, key=by_number):
        yield link
        for patch in faults:
            if link in of(patch):
                yield f"    {patch.name}{' (in part, or in no release yet)' if is_in_newest(patch) else ''}"
