"""Remembers which steps of `make matrix` have passed, so that a run that was stopped goes on from there."""

import hashlib
import subprocess
from collections.abc import Callable
from pathlib import Path


class Progress:
    """What has passed on these very files. The manual is left out, since the matrix writes to it."""

    def __init__(self, checkout: Path, folder: Path) -> None:
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", ":!:*.md"]
        digest = hashlib.sha256()
        for name in sorted(subprocess.check_output(command, cwd=checkout, text=True).split("\0")):
            if (file := checkout / name).is_file():
                digest.update(name.encode() + hashlib.sha256(file.read_bytes()).digest())
        folder.mkdir(parents=True, exist_ok=True)
        self.file = folder / digest.hexdigest()[:16]
        self.file.touch()

    def run(self, step: str, work: Callable[[], list[str]]) -> list[str]:
        """`work` returns what failed."""
        if step in self.file.read_text(encoding="utf-8").splitlines():
            print(f"== {step}: passed in an earlier run", flush=True)
            return []
        if not (failures := work()):
            with self.file.open("a", encoding="utf-8") as passed:
                print(step, file=passed)
        return failures
