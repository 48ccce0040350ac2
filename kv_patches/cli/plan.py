"""Show which decode rank reads which blocks from which port, under vllm-ascend's MooncakeConnectorV1."""

import argparse
import json
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from kv_patches.cli import display, numbers, plan_drawing
from kv_patches.dcp import planner
from kv_patches.dcp.layout import Group, Kind, Layout, Pair, Unservable

CONNECTOR = "MooncakeConnectorV1"
_RULES = f"vllm-ascend's {CONNECTOR}"
_OTHERS = "NIXL and vLLM's own MooncakeConnector have other rules, not shown here."
MAX_COPIES = 1 << 23
"""Of kernel blocks, by all ranks together. TP 16 and a million tokens make 125,000."""
MAX_SIZES = {"tp": 64, "dcp": 64, "pp": 16, "pcp": 16, "dp": 1024}
_CACHES = {
    "mla": "mla",
    "gqa": "gqa",
    "mha": "gqa",
    "sparse": "indexer",
    "sfa": "indexer",
    "indexer": "indexer",
    "mamba": "state",
    "kda": "state",
    "hybrid": "state",
}


@dataclass(frozen=True)
class _Sizes:
    tp: int = 1
    dcp: int = 1
    pp: int = 1
    pcp: int = 1
    dp: int = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prefill", required=True, type=_side, metavar="SIZES", help="such as tp=4,dcp=2; also pp, pcp, dp")
    add("--decode", required=True, type=_side, metavar="SIZES", help="such as tp=4,dcp=4")
    add(
        "--tokens",
        type=numbers.count,
        default=1000,
        help="the prompt's length, such as 1000 or 128k (default: 1000)",
    )
    add("--cached", type=numbers.whole, default=0, metavar="TOKENS", help="a prefix hit on the decode side")
    add(
        "--cache",
        "--kind",
        type=_cache,
        default=frozenset(),
        metavar="KIND",
        help="mla (default), gqa, sparse, mla+mamba or gqa+mamba",
    )
    add("--heads", "--kv-heads", type=numbers.count, help="KV heads of a GQA model (default: 8)")
    add(
        "--block-size", type=numbers.count, default=128, metavar="TOKENS", help="on both sides (default: 128)"
    )
    add("--prefill-block-size", type=numbers.count, metavar="TOKENS", help="if the prefill side's differs")
    add("--kernel-block-size", type=numbers.count, metavar="TOKENS", help="default: the smaller block size")
    add("--base-port", "--kv-port", type=numbers.count, default=30000, metavar="PORT", help="default: 30000")
    add(
        "--dp-rank",
        type=numbers.whole,
        default=0,
        metavar="RANK",
        help="the prefill replica that is read (default: 0)",
    )
    parser.epilog = f"{_OTHERS} Exits 1 if the layout cannot work."


def run(arguments: argparse.Namespace) -> int:
    try:
        report = _report(arguments)
    except Unservable as reason:
        return _fail(arguments, f"This layout cannot work with {_RULES}", reason, 1)
    except argparse.ArgumentTypeError as reason:
        return _fail(arguments, "kv-patches plan: error", reason, 2)
    if arguments.json:
        print(json.dumps(report))
    else:
        plan_drawing.draw(report, display.console())
        display.console().print(f"\nThis is the plan of {_RULES}, patched.\n{_OTHERS}")
    return 0


def _fail(arguments: argparse.Namespace, heading: str, reason: Exception, status: int) -> int:
    if arguments.json:
        print(json.dumps({"ok": False, "connector": CONNECTOR, "reason": str(reason)}))
    else:
        display.console(stderr=status == 2).print(f"{heading}: {reason}.", style="red")
        if status == 1:
            display.console().print(_OTHERS)
    return status


def _report(arguments: argparse.Namespace) -> dict[str, Any]:
    pair, cache = _pair(arguments)
    prefill, decode, groups = pair
    tokens, cached, ports = arguments.tokens, arguments.cached, prefill.size * arguments.prefill.dp
    _check(arguments, pair, ports)
    # The decode side computes a hybrid model's last token itself, from the state before it.
    end = tokens - (groups[-1].kind is Kind.STATE and tokens > 1)
    start = cached if cached >= end else cached - cached % (decode.block_size * decode.dcp)
    tables = [[list(range(-(-end // (side.block_size * side.dcp)))), [0]] for side in (prefill, decode)]
    first_port = prefill.first_port(arguments.base_port, arguments.dp_rank)
    plan = planner.plan(pair, planner.Transfer(start, end, *tables), first_port)
    return {
        "ok": True,
        "connector": CONNECTOR,
        "prefill": {**prefill._asdict(), "dp": arguments.prefill.dp, "dp_rank": arguments.dp_rank},
        "decode": {**decode._asdict(), "dp": arguments.decode.dp},
        "cache": cache,
        "heads": groups[0].heads,
        "kernel_block_size": groups[0].kernel_size,
        "tokens": tokens,
        "cached": start,
        "ports": list(range(arguments.base_port, arguments.base_port + ports)),
        "done_signals": {str(port): count for port, count in sorted(plan.awaited.items())},
        "ranks": [
            {
                "rank": rank,
                "reads": [_read(pair, rank, read) for read in reads],
                "signals": plan.signals[rank],
            }
            for rank, reads in enumerate(plan.reads)
        ],
    }


def _pair(arguments: argparse.Namespace) -> tuple[Pair, str]:
    kinds = arguments.cache
    gqa = "gqa" in kinds or (arguments.heads is not None and not kinds & {"mla", "indexer"})
    if not gqa and (arguments.heads or 1) > 1:
        raise argparse.ArgumentTypeError("MLA has one KV head, so leave --heads out or use --cache gqa")
    sizes = arguments.prefill_block_size or arguments.block_size, arguments.block_size
    kernel_size = arguments.kernel_block_size or min(sizes)
    groups = [Group(Kind.ATTENTION, (arguments.heads or 8) if gqa else 1, kernel_size)]
    groups += [Group(Kind.INDEXER, 1, kernel_size)] * ("indexer" in kinds)
    groups += [Group(Kind.STATE, table=1)] * ("state" in kinds)
    prefill, decode = (
        Layout(side.tp, side.dcp, side.pp, side.pcp, size)
        for side, size in zip((arguments.prefill, arguments.decode), sizes, strict=True)
    )
    name = "gqa" if gqa else "sparse" if "indexer" in kinds else "mla"
    return Pair(prefill, decode, tuple(groups)), name + "+mamba" * ("state" in kinds)


def _check(arguments: argparse.Namespace, pair: Pair, ports: int) -> None:
    """The planner's rules, those that vllm-ascend enforces at start-up, and this command's limit."""
    prefill, decode, groups = pair
    if prefill.tp < decode.tp:
        raise Unservable(f"the prefill TP ({prefill.tp}) must be at least the decode TP ({decode.tp})")
    pair.check()
    if "indexer" in arguments.cache and any(
        side.dcp not in (1, side.tp, side.stage_size) for side in pair[:2]
    ):
        raise Unservable("a sparse model's DCP must be 1 or equal to its TP")
    if arguments.cached > arguments.tokens:
        raise argparse.ArgumentTypeError(
            f"--cached ({arguments.cached}) is more than --tokens ({arguments.tokens})"
        )
    if arguments.dp_rank >= arguments.prefill.dp:
        raise argparse.ArgumentTypeError(
            f"--dp-rank ({arguments.dp_rank}) must be below the prefill dp ({arguments.prefill.dp})"
        )
    if arguments.base_port + ports - 1 > 65535:
        raise Unservable(f"{ports} ports from {arguments.base_port} run past 65535")
    limit = MAX_COPIES // (prefill.tp * prefill.pp) * groups[0].kernel_size
    if arguments.tokens > limit:
        raise argparse.ArgumentTypeError(
            f"--tokens is over this command's limit of {limit:,} for this layout"
        )


def _read(pair: Pair, rank: int, read: planner.Read) -> dict[str, Any]:
    """Blocks are given as evenly spaced runs: by their place in the prompt, and in each side's table."""
    group, decode = pair.groups[read.group], pair.decode
    scale, shards = group.rows_per_entry(decode), group.shards(decode)
    blocks = [(row // scale * shards + rank % shards) * scale + row % scale for row in read.destination]
    return {
        "port": read.port,
        "pp_rank": read.stage,
        "cache": group.kind.value,
        "count": len(blocks),
        "blocks": [] if group.kind is Kind.STATE else _runs(blocks),
        "source_blocks": _runs(read.source),
        "destination_blocks": _runs(read.destination),
        "head_offset": read.head_offset,
        "head_parts": read.head_parts,
    }


def _runs(blocks: list[int]) -> list[dict[str, int]]:
    """Ascending blocks whose gaps repeat, as few runs that each have one step."""
    gaps = [after - before for before, after in pairwise(blocks)]
    width = next(n for n in range(1, len(blocks) + 1) if gaps[n:] == gaps[: max(0, len(gaps) - n)])
    lanes = [blocks[lane::width] for lane in range(width)]
    return [
        {"first": lane[0], "last": lane[-1], "step": lane[1] - lane[0] if lane[1:] else 1} for lane in lanes
    ]


def _side(text: str) -> _Sizes:
    """As in "tp=4,dcp=2", "TP4/DCP2" or "tp: 4 dcp: 2"."""
    item = r"([a-z]+)(?:[_-]size)?\s*[=:]?\s*([0-9]{1,9})(?![0-9])"
    cleaned = text.lower()
    if not re.search(item, cleaned) or re.sub(rf"{item}|[\s,;/]", "", cleaned):
        raise argparse.ArgumentTypeError(f"expected sizes such as tp=4,dcp=2, and got {text!r}")
    sizes: dict[str, int] = {}
    for name, digits in re.findall(item, cleaned):
        if name not in MAX_SIZES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(MAX_SIZES)}")
        if name in sizes:
            raise argparse.ArgumentTypeError(f"{name} is given twice")
        if not 1 <= int(digits) <= MAX_SIZES[name]:
            raise argparse.ArgumentTypeError(f"{name} must be from 1 to {MAX_SIZES[name]}, and is {digits}")
        sizes[name] = int(digits)
    return _Sizes(**sizes)


def _cache(text: str) -> frozenset[str]:
    kinds = frozenset(_CACHES.get(word, "") for word in re.findall(r"[^\s+,/_-]+", text.lower()))
    if not kinds or "" in kinds or ("gqa" in kinds and kinds & {"mla", "indexer"}):
        raise argparse.ArgumentTypeError(
            f"expected mla, gqa, sparse, mla+mamba or gqa+mamba, and got {text!r}"
        )
    return kinds
