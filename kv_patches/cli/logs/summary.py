"""What `kv-patches explain` has found in its logs, as data and as text."""

from dataclasses import dataclass, field
from typing import TypedDict

from rich.console import Console

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli.display import printable
from kv_patches.cli.logs import advice, text
from kv_patches.cli.logs.diagnosis import Category, Depth
from kv_patches.cli.logs.origin import Facts
from kv_patches.cli.logs.search import Finding, Search
from kv_patches.runtime import Patch, Side

MOST_UNKNOWN, MOST_PEERS_SHOWN = 5, 10

_WITHOUT_A_PATCH = {
    Category.UNFIXED: "none. This fault is known and unfixed.",
    Category.SETUP: "none is needed. This is an error of the set-up.",
    Category.OUTAGE: "none. No patch makes this transfer succeed.",
    Category.REPORT: "none is needed. kv-patches itself logs this line.",
}


class Explanation(TypedDict):
    log: str
    line: int
    count: int
    first_time: str | None
    last_time: str | None
    text: str
    kind: str
    symptom: str
    cause: str
    engine: str
    connectors: list[str]
    patch: str | None
    side: str | None
    applied: bool
    ruled_out: bool
    advice: str
    aftermath: list[str]


class PeerSummary(TypedDict):
    log: str
    peer: str
    lines: int
    requests: int
    first_time: str | None
    last_time: str | None


class UnknownError(TypedDict):
    log: str
    line: int
    text: str


@dataclass
class Summary:
    faults: list[Explanation] = field(default_factory=list)
    peers: list[PeerSummary] = field(default_factory=list)
    unknown: list[UnknownError] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, log: str, search: Search) -> None:
        self.faults += [_explain(log, finding, search.facts) for finding in search.findings()]
        self.peers += [
            PeerSummary(
                log=log,
                peer=peer.host,
                lines=peer.lines,
                requests=len(peer.requests),
                first_time=text.time_of(peer.first_line),
                last_time=text.time_of(peer.last_line),
            )
            for peer in search.peers.worst_first()
        ]
        errors = search.unknown()[:MOST_UNKNOWN]
        self.unknown += [UnknownError(log=log, line=each.line, text=each.text) for each in errors]

    def cannot_read(self, path: str, why: str) -> None:
        self.problems.append(printable(f"Cannot read {path}: {why}."))

    def show(self, out: Console) -> None:
        # Messages that mean the same, as the several lines of one failure do, are explained once.
        alike: dict[tuple[object, ...], list[Explanation]] = {}
        for fault in self.faults:
            key = fault["log"], fault["symptom"], fault["cause"], fault["side"], fault["advice"]
            alike.setdefault(key, []).append(fault)
        for faults in alike.values():
            _show_fault(out, faults)
        if self.peers:
            _show_peers(out, self.peers)
        if self.unknown:
            out.print("The first errors of KV transfer that this version does not know:", style="bold")
            for error in self.unknown:
                out.print(f"  {error['log']}:{error['line']}: {error['text']}")
        elif not self.faults and not self.problems:
            out.print(
                "No known fault is in the log. Many faults log nothing, or log on the other server.\n"
                "`kv-patches verify` finds those in a build, and `kv-patches probe` in a running pair."
            )


def _explain(log: str, finding: Finding, facts: Facts) -> Explanation:
    known, fault = finding.known, finding.known.fault
    patch: Patch | None
    if isinstance(fault, Patch):
        kind, patch = Category.FAULT, fault
        what_to_do = advice.for_patch(fault, facts, is_aftermath=known.depth is Depth.AFTERMATH)
    else:
        kind, patch, what_to_do = fault.kind, CATALOGUE[fault.patch] if fault.patch else None, fault.advice
    applied = bool(patch and (patch.name in facts.applied or kind is Category.REPORT))
    return Explanation(
        log=log,
        line=finding.line,
        count=finding.count,
        first_time=finding.time,
        last_time=finding.last_time,
        text=finding.text,
        kind=kind.value,
        symptom=fault.symptom,
        cause=known.cause,
        engine=fault.engine.distribution,
        connectors=[each.name for each in known.connectors],
        patch=patch.name if patch else None,
        side=(known.message.side or patch.side).value if patch else None,
        applied=applied,
        ruled_out=isinstance(fault, Patch) and advice.objection(fault, facts) is not None,
        advice=what_to_do,
        aftermath=sorted({each.name for each in finding.aftermath if not advice.objection(each, facts)}),
    )


def _show_fault(out: Console, faults: list[Explanation]) -> None:
    for each in faults:
        times = f" ({each['count']:,} times{_span(each)})" if each["count"] > 1 else ""
        out.print(f"{each['log']}:{each['line']}: {each['text']}{times}", style="bold")
    fault, kind = faults[0], Category(faults[0]["kind"])
    names = " or ".join(dict.fromkeys(name for each in faults for name in each["connectors"]))
    where = f" ({names or 'any connector'}, {fault['engine']})" if names or kind is Category.FAULT else ""
    label = (
        "Like: "
        if fault["ruled_out"]
        else "Fault:"
        if kind in (Category.FAULT, Category.UNFIXED)
        else "Event:"
    )
    out.print(f"  {label} {fault['symptom'].rstrip('.')}{where}.")
    out.print(f"  Cause: {fault['cause'].rstrip('.')}.")
    if kind is not Category.FAULT:
        out.print(f"  Patch: {_WITHOUT_A_PATCH[kind]}", style="yellow")
    elif fault["ruled_out"]:
        side = Side(fault["side"]).words
        out.print(f"  Patch: {fault['patch']}, on {side}, but it is no cure for this server.", style="yellow")
    else:
        out.print(f"  Patch: {fault['patch']}, on {Side(fault['side']).words}.", style="green")
    out.print(f"  Next:  {fault['advice'].rstrip('.')}.")
    if aftermath := sorted({name for each in faults for name in each["aftermath"]}):
        out.print(
            f"  Also:  After a failed transfer, an engine without {' or '.join(aftermath)} may hang, "
            "die or give wrong tokens. No patch removes the cause above."
        )
    out.print()


def _show_peers(out: Console, peers: list[PeerSummary]) -> None:
    out.print("The peers that those lines name:", style="bold")
    for peer in sorted(peers, key=lambda each: -each["lines"])[:MOST_PEERS_SHOWN]:
        requests = f"{_counted(peer['requests'], 'request')} in " if peer["requests"] else ""
        out.print(
            f"  {peer['peer']}: {requests}{_counted(peer['lines'], 'line')} of {peer['log']}{_span(peer)}"
        )
    if len(peers) > MOST_PEERS_SHOWN:
        out.print(f"  and {len(peers) - MOST_PEERS_SHOWN:,} more, which --json lists")
    out.print()


def _counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def _span(lines: Explanation | PeerSummary) -> str:
    first, last = lines["first_time"], lines["last_time"]
    if not (first and last):
        return ""
    return f", at {first}" if first == last else f", from {first} to {last}"
