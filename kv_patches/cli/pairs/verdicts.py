"""What the decode server's checksum has found of a load, as its answer has it."""

from dataclasses import dataclass

from kv_patches.cli.display import printable
from kv_patches.engine.added_fields import VERDICT


@dataclass(frozen=True)
class ReportedVerdict:
    result: str
    reason: str | None = None
    group: int | None = None
    ranks: tuple[int, ...] = ()
    tokens: tuple[tuple[int, int], ...] = ()
    """The runs of tokens that differ, each up to but not including its end."""

    @classmethod
    def of(cls, body: object) -> "ReportedVerdict | None":
        try:
            found = body["kv_transfer_params"][VERDICT]  # type: ignore[index]
            if found["result"] != "corrupt":
                return cls(printable(found["result"]), printable(found.get("reason", "")) or None)
            runs = tuple((int(start), int(end)) for start, end in found["tokens"])
            return cls("corrupt", None, int(found["group"]), tuple(map(int, found["ranks"])), runs)
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    @property
    def is_exact(self) -> bool:
        return self.result in ("sound", "corrupt")

    def __str__(self) -> str:
        runs = ", ".join(f"{start}-{end - 1}" for start, end in self.tokens[:4]) + ", ..." * (
            len(self.tokens) > 4
        )
        return (
            f"the KV of tokens {runs} is not the prefill server's "
            f"(cache group {self.group}, decode ranks {', '.join(map(str, self.ranks))})"
        )
