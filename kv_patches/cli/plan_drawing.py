"""Draws the report of `kv-patches plan`. Its size depends on the layouts, never on the prompt's length."""

from itertools import groupby
from typing import Any

from rich.console import Console
from rich.table import Table

from kv_patches.dcp.layout import Layout

_SAMPLE = 3


def draw(report: dict[str, Any], out: Console) -> None:
    prefill, decode = (
        Layout(*(report[side][name] for name in Layout._fields)) for side in ("prefill", "decode")
    )
    heads = f" with {report['heads']} KV heads" if report["cache"].startswith("gqa") else ""
    cached = f", {report['cached']:,} of them cached" if report["cached"] else ""
    out.print(f"Prefill {prefill} -> decode {decode}", style="bold")
    out.print(f"{report['cache']}{heads}; {report['tokens']:,} tokens{cached}", end="; ")
    out.print(f"blocks of {report['kernel_block_size']} tokens, numbered from 0\n")

    if any(rank["reads"] for rank in report["ranks"]):
        _draw_map(report, out)
        out.print(_reads(report))
    else:
        out.print(
            "Nothing is read: the decode side has the whole prompt, and only releases the prefill side."
        )

    out.print("\nDone signals that each prefill rank waits for:")
    by_count = sorted(report["done_signals"].items(), key=lambda item: item[1])
    for count, ports in groupby(by_count, key=lambda item: item[1]):
        out.print(f"  {count} on {_spans([int(port) for port, _ in ports])}")
    if prefill.stage_size > prefill.dcp:
        out.print("Among prefill ranks that hold the same KV, the request's id picks the one read.")
    out.print(f"\nPorts to open on the prefill side: {_spans(report['ports'])} (TCP)", style="bold")
    out.print("Mooncake's transfer engine picks its own ports besides these.")


def _draw_map(report: dict[str, Any], out: Console) -> None:
    """A row for each decode rank and a column for each prefill rank, if a line has room for them."""
    ports = [int(port) for port in report["done_signals"]]
    width = len(str(len(ports) - 1)) + 1
    if 5 + width * len(ports) > out.width:
        return
    out.print(" " * 5 + "".join(f"{port - ports[0]:>{width}}" for port in ports), style="dim")
    for rank in report["ranks"]:
        marks = dict.fromkeys(rank["signals"], "o") | {read["port"]: "#" for read in rank["reads"]}
        out.print(f"D{rank['rank']:<4}" + "".join(f"{marks.get(port, '.'):>{width}}" for port in ports))
    out.print(f"Column n is port {ports[0]} + n.  # reads  o only releases\n", style="dim")


def _reads(report: dict[str, Any]) -> Table:
    table = Table("Rank", "Cache", "From port", "Blocks", "Count", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for rank in report["ranks"]:
        label = f"D{rank['rank']}"
        for cache in dict.fromkeys(read["cache"] for read in rank["reads"]):
            for ports, blocks, count in _lines([read for read in rank["reads"] if read["cache"] == cache]):
                table.add_row(label, cache, ports, blocks, count)
                label = ""
        if label:
            table.add_row(label, "nothing")
    return table


def _lines(reads: list[dict[str, Any]]) -> list[tuple[str, str, str]]:
    """PP stages and head slices read the same blocks, and share a line."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for read in sorted(reads, key=lambda read: [run["first"] for run in read["blocks"]]):
        alike.setdefault(_blocks(read["blocks"]), []).append(read)
    parts = reads[0]["head_parts"]
    note = f" (1/{parts} of the heads each)" if parts > 1 else ""
    if len(alike) <= 4:
        return [
            (_spans([read["port"] for read in same]), blocks + note, f"{same[0]['count']:,}")
            for blocks, same in alike.items()
        ]
    # Many shards take turns, which one line says better than one for each.
    runs = [run for same in alike.values() for run in same[0]["blocks"]]
    count = sum(same[0]["count"] for same in alike.values())
    return [(_spans([read["port"] for read in reads]) + " in turn", _blocks(runs) + note, f"{count:,}")]


def _blocks(runs: list[dict[str, int]]) -> str:
    if not runs:
        return "the state"
    ranges = [range(run["first"], run["last"] + 1, run["step"]) for run in runs]
    count, last = sum(map(len, ranges)), max(run["last"] for run in runs)
    first = sorted(block for blocks in ranges for block in blocks[: _SAMPLE + 2])
    if count > 2 and count == last - first[0] + 1:
        return f"{first[0]}-{last}"
    return ", ".join(map(str, first if count <= _SAMPLE + 2 else [*first[:_SAMPLE], "...", last]))


def _spans(ports: list[int]) -> str:
    """As in "30000-30003, 30008"."""
    runs = groupby(enumerate(sorted(set(ports))), key=lambda item: item[1] - item[0])
    spans = [[port for _, port in run] for _, run in runs]
    return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
