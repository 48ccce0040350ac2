"""Turns the benchmarks' output into docs/benchmarks.md and the README's chart.

A benchmark's last line is a JSON list of results, each with a `name`, a `ratio`, a `target` or null, and
whether "lower" or "higher" is `better`. One with `contenders` is also drawn as bars of its own, and a
`note` is printed under the table.
"""

import ast
import json
import logging
import os
import platform
from typing import Any

from tools.environments import ROOT

Result = dict[str, Any]
_MET, _MISSED, _OTHER = "#2a7f62", "#c0392b", "#9aa5ad"


def _meets(result: Result) -> bool:
    ratio, target = result["ratio"], result["target"]
    if target is None:
        return True
    return ratio <= target if result["better"] == "lower" else ratio >= target


def _target(result: Result) -> str:
    if result["target"] is None:
        return "none"
    return f"{'≤' if result['better'] == 'lower' else '≥'} {result['target']:g}"


def write(outputs: dict[str, str]) -> list[str]:
    """`outputs` are by benchmark. Returns the names of the results that miss their target."""
    results = {name: json.loads(output.strip().splitlines()[-1]) for name, output in outputs.items()}
    lines = [
        "# Benchmarks\n",
        f"`make bench` writes this page and the chart. These figures are from {os.cpu_count()} "
        f"{platform.machine()} cores with no accelerator. Each ratio's two sides come from the same run.\n",
        "![The results as a chart](benchmarks.svg)\n",
    ]
    for name, found in results.items():
        method = ast.get_docstring(ast.parse((ROOT / f"benchmarks/{name}.py").read_bytes()))
        lines += [f"## [{name}](../benchmarks/{name}.py)\n", f"{method}\n"]
        lines += ["| Result | Ratio | Target |", "| --- | --- | --- |"]
        for each in found:
            target = _target(each) + ("" if _meets(each) else ", missed")
            lines.append(f"| {each['name']} | {each['ratio']:.3f} | {target} |")
        lines += [f"\n{each['note']}" for each in found if "note" in each]
        for contenders in (each["contenders"] for each in found if "contenders" in each):
            lines += ["\n| Servers | Correct answers per second | Requests lost |", "| --- | --- | --- |"]
            lines += [f"| {c['name']} | {c['rate']:.1f} | {c['lost']} of {c['sent']} |" for c in contenders]
        lines.append("")
    (ROOT / "docs/benchmarks.md").write_text("\n".join(lines), encoding="utf-8")
    flat = [each for found in results.values() for each in found]
    _draw(flat)
    return [each["name"] for each in flat if not _meets(each)]


def _draw(results: list[Result]) -> None:
    logging.getLogger("matplotlib").setLevel(logging.WARNING)  # nox turns every logger up.
    import matplotlib
    from matplotlib.figure import Figure

    [contenders] = [each["contenders"] for each in results if "contenders" in each]
    rows = [len(contenders), len(results)]
    figure = Figure(figsize=(9, 1.4 + 0.27 * sum(rows)), layout="constrained")
    pair, ratios = figure.subplots(2, height_ratios=rows)

    colours = [_MET if each["name"].startswith("patched") else _OTHER for each in contenders]
    bars = pair.barh(
        [each["name"] for each in contenders], [each["rate"] for each in contenders], color=colours
    )
    pair.bar_label(
        bars, [f" {each['rate']:.1f}, lost {each['lost']} of {each['sent']}" for each in contenders]
    )
    pair.set_title("Correct answers per second, starved prefill pool", loc="left")

    colours = [_OTHER if each["target"] is None else _MET if _meets(each) else _MISSED for each in results]
    bars = ratios.barh([each["name"] for each in results], [each["ratio"] for each in results], color=colours)
    ratios.bar_label(bars, [f" {each['ratio']:.2f} (target {_target(each)})" for each in results])
    ratios.set_title("Ratios, each against its target", loc="left")

    for axes in (pair, ratios):
        axes.invert_yaxis()
        axes.margins(x=0.35, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(ROOT / "docs/benchmarks.svg", metadata={"Date": None})
