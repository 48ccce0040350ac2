"""What the commands' output has in common."""

from rich.console import Console

from kv_patches.runtime.build import Build
from kv_patches.runtime.engines import ENGINES

NO_ENGINE = (
    "No engine is installed: this Python environment has no vllm, vllm-ascend or vllm-omni. "
    "Install kv-patches in the environment that runs your server."
)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leaves it to `main`. Rich would exit with 1, which here means that a check has failed."""
        self.quiet = True
        raise BrokenPipeError


def console(stderr: bool = False) -> Console:
    """Text is printed as it is: brackets in a user's value are not markup."""
    return _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)


def engine_versions(build: Build) -> dict[str, str | None]:
    return {engine.distribution: build.versions.get(engine) for engine in ENGINES}


def engine_line(build: Build) -> str:
    return "Engines: " + ", ".join(map(build.describe, build.versions))


def printable(text: str) -> str:
    """For what a log, a server or a file's name says: a terminal must not act on it."""
    return "".join(each if each.isprintable() else " " for each in text)
