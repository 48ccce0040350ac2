"""The pages of the manual that come from the patches' declarations. `make docs` writes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kv_patches.catalogue import CATALOGUE
from kv_patches.cli import effects
from kv_patches.cli.logs.diagnosis import Diagnosis
from kv_patches.cli.logs.outages import OUTAGES
from kv_patches.cli.logs.own_lines import OWN_LINES
from kv_patches.cli.logs.search import KnownLine
from kv_patches.cli.logs.setup_errors import SETUP_ERRORS
from kv_patches.cli.logs.unfixed import UNFIXED
from kv_patches.listing import HOMES
from kv_patches.runtime import VLLM, Cure, Patch
from kv_patches.runtime.counters import INTERVENTIONS
from tools import connectors, inside, support
from tools.environments import ROOT

_NOTICE = "`make docs` writes this page from the declarations in the code.\n"


def pages() -> dict[Path, str]:
    lines = {
        "symptoms": _symptoms(),
        "patches": _catalogue(),
        "counters": _counters(),
        "connectors": _connectors(),
        "inside-a-server": [f"# Inside a server\n\n{_NOTICE}", *inside.page()],
    }
    written = {ROOT / f"docs/{name}.md": "\n".join(page).rstrip() + "\n" for name, page in lines.items()}
    return written | {support.PAGE: support.render(support.read())}


def _symptoms() -> Iterator[str]:
    yield f"# From symptom to patch\n\n{_NOTICE}"
    yield "[`kv-patches explain`](diagnosis.md) looks a whole log up. In a line, `...` stands for any text.\n"
    yield "## Faults that log a line\n"
    yield "| Error or log line | Connector | Cause | Patch | Needed on |\n| --- | --- | --- | --- | --- |"
    for patch in CATALOGUE.patches:
        for lines, about in _logged(patch):
            side = (about.message.side or patch.side).words
            yield f"| {lines} | {_link(patch.name)} | {side} |"
    yield "\n## What you see\n"
    yield "Most of these log nothing. `kv-patches verify NAME` shows if your build has the fault.\n"
    yield "| Symptom | Connector | Patch | Needed on |\n| --- | --- | --- | --- |"
    for patch in CATALOGUE.patches:
        where = _where(patch, patch.connectors)
        yield f"| {patch.symptom} | {where} | {_link(patch.name)} | {patch.side.words} |"
    sections = {
        "Known and unfixed": UNFIXED,
        "Errors of the set-up": SETUP_ERRORS,
        "Failures of a peer or the network": OUTAGES,
        "The package's own warnings and errors": OWN_LINES,
    }
    for title, diagnoses in sections.items():
        yield f"\n## {title}\n"
        yield "| Error or log line | Connector | Cause | What you see | What to do |"
        yield "| --- | --- | --- | --- | --- |"
        for each in diagnoses:
            yield from (f"| {lines} | {each.symptom} | {each.advice} |" for lines, _ in _logged(each))


def _logged(fault: Patch | Diagnosis) -> Iterator[tuple[str, KnownLine]]:
    """The first three cells of each row. Messages with the same connector, cause and side share one."""
    rows: dict[tuple[str, object], list[KnownLine]] = {}
    for known in (KnownLine.of(fault, message) for message in fault.messages):
        where = _where(fault, [each.name for each in known.connectors])
        rows.setdefault((f"{where} | {known.cause}", known.message.side), []).append(known)
    for (cells, _), alike in rows.items():
        lines = "<br>".join("`" + known.message.strip().replace("|", "\\|") + "`" for known in alike)
        yield f"{lines} | {cells}", alike[0]


def _where(fault: Patch | Diagnosis, connectors: Sequence[str]) -> str:
    engine = "" if fault.engine is VLLM else f" ({fault.engine.distribution})"
    return (", ".join(connectors) or "any") + engine


def _link(name: str) -> str:
    return f"[`{name}`](patches.md#{name.replace('.', '')})"


def _catalogue() -> Iterator[str]:
    yield f"# Patch catalogue\n\n{_NOTICE}"
    yield "Each source file opens with the cause and the rule. [Support](support.md) has the releases."
    yield "[Deployment](deployment.md#three-steps) says what counts as a backport.\n"
    for patch in CATALOGUE.patches:
        source = _source_file(patch)
        yield f"## {patch.name}\n\n{patch.symptom}.\n"
        yield f"- Origin: {effects.origin(patch)}"
        yield f"- For a request with no fault: {effects.WITHOUT_A_FAULT[patch.name]}"
        yield f"- Source: [{source}](../{source})"
        yield f"- Offered on: `{patch.engine.distribution}{patch.offered}`"
        if patch.connector:
            yield f"- Connector: `{patch.connector}`"
        if patch.needs:
            yield f"- Needs: {', '.join(map(_link, patch.needs))}"
        if patch.not_needed:
            yield f"- Not needed where: {'; or '.join(patch.not_needed)}"
        links = (f"<{link}>{' (a cure)' if isinstance(link, Cure) else ''}" for link in patch.upstream)
        yield f"- Upstream: {', '.join(links) or 'no report is known'}\n"


def _source_file(patch: Patch) -> Path:
    module = HOMES[patch.name][1].partition(":")[0]
    return Path("kv_patches", *module.split(".")).with_suffix(".py")


def _connectors() -> Iterator[str]:
    yield f"# Connectors\n\n{_NOTICE}"
    yield from connectors.table(_link)


def _counters() -> Iterator[str]:
    yield f"# Counters\n\n{_NOTICE}"
    yield "[Monitoring](monitoring.md) says how they reach `/metrics`, and which deserve a page.\n"
    yield "| Counter | What it counts |\n| --- | --- |"
    for name, intervention in sorted(INTERVENTIONS.items()):
        yield f"| `kv_patches_{name}_total` | {intervention.description} |"
