"""Check a running prefill/decode pair: is the KV pulled, and are the answers the decode server's own?"""

import argparse
import json
import os
import re
from dataclasses import asdict, dataclass, field
from urllib.parse import urlsplit

from rich.console import Console

from kv_patches.cli import display, numbers
from kv_patches.cli.pairs import answers, client, pulls, trials
from kv_patches.cli.pairs.client import Endpoint, RequestFailed
from kv_patches.cli.pairs.pulls import PullEvidence
from kv_patches.cli.pairs.route import PairRoute
from kv_patches.cli.pairs.servers import ServerIdentity
from kv_patches.cli.pairs.trials import LengthTrial, Prober

MAX_LENGTHS = 32
MAX_TOKENS = 1 << 20
MAX_TIMEOUT_S = 3600
_USUAL_BLOCK_SIZE = 16


class CannotProbe(Exception):
    """It says nothing about whether the pair is sound."""


@dataclass
class ProbeReport:
    ok: bool = False
    summary: str = ""
    failing_lengths: list[int] = field(default_factory=list)
    prefill: ServerIdentity | None = None
    decode: ServerIdentity | None = None
    model: str | None = None
    requests: int = 0
    noise: float | None = None
    tolerance: float | None = None
    prompts: list[dict[str, object]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prefill", required=True, type=client.url, metavar="URL", help="the prefill server, not a router")
    add("--decode", required=True, type=client.url, metavar="URL", help="the decode server")
    add(
        "--bootstrap",
        type=client.url,
        metavar="URL",
        help="for vLLM's MooncakeConnector: its bootstrap server, as the decode server reaches it",
    )
    add(
        "--api-key",
        type=_key,
        default=os.environ.get("VLLM_API_KEY", ""),
        metavar="KEY",
        help="default: $VLLM_API_KEY",
    )
    add("--model", help="default: the first that both servers list")
    add("--dcp", type=_counts, default=[], metavar="SIZES", help="DCP sizes other than 1, 2, 4 and 8")
    add("--block-size", type=numbers.count, metavar="TOKENS", help="default: from each server's /metrics")
    add("--lengths", type=_counts, metavar="TOKENS", help="prompt lengths of your own, such as 129,8k")
    add("--timeout", type=_seconds, default=60, metavar="SECONDS", help="for each request (default: 60)")
    parser.epilog = (
        "Exits 1 if the pair fails at some prompt length, and 2 if it could not be checked. "
        "Do not swap the two URLs: a stock Mooncake server dies of a request for the other side."
    )


def run(arguments: argparse.Namespace) -> int:
    # With --json, standard output holds the report alone.
    out, report = display.console(stderr=arguments.json), ProbeReport()
    try:
        _probe(arguments, report, out)
    except (CannotProbe, RequestFailed) as error:
        if report.failing_lengths:
            report.notes.append(f"The probe ended early: {error}")
        else:
            report.ok, report.summary = False, f"The pair could not be checked: {error}."
    if arguments.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        for note in report.notes:
            out.print(f"{note}.", style="yellow")
        out.print(report.summary, style="green" if report.ok else "bold red")
    return 0 if report.ok else 1 if report.failing_lengths else 2


def _probe(arguments: argparse.Namespace, report: ProbeReport, out: Console) -> None:
    if arguments.prefill == arguments.decode:
        raise CannotProbe("--prefill and --decode are the same. Give each server's own URL, not a router's")
    prefill = Endpoint("prefill", arguments.prefill, arguments.timeout, arguments.api_key)
    decode = Endpoint("decode", arguments.decode, arguments.timeout, arguments.api_key)
    bootstrap = Endpoint("bootstrap", arguments.bootstrap, arguments.timeout) if arguments.bootstrap else None
    report.prefill, report.decode = sides = ServerIdentity.of(prefill), ServerIdentity.of(decode)
    out.print(f"Prefill: {report.prefill}\nDecode:  {report.decode}\n")
    if report.prefill.version != report.decode.version:
        report.notes.append("The two servers do not show the same version of kv-patches")
    _refuse_swap(prefill, decode, bootstrap)
    report.model = _model(arguments.model, sides)
    sizes = [size for side in sides if (size := arguments.block_size or side.block_size)]
    if not sizes:
        sizes = [_USUAL_BLOCK_SIZE]
        report.notes.append(f"No /metrics shows the block size. It was taken as {sizes[0]}: see --block-size")
    lengths = _lengths(arguments, sizes, min(side.models[report.model] or MAX_TOKENS for side in sides))

    route = PairRoute(prefill, decode, bootstrap, report.model)
    route.find_engines()
    prober = Prober(route, max(sizes))
    prober.choose_vocabulary()
    try:
        for number, length in enumerate(lengths, 1):
            with out.status(f"{length:,} tokens"):
                trial = prober.try_length(length, measure_fault=number in (1, len(lengths)))
            out.print(f"[{number}/{len(lengths)}] {_describe(trial)}")
            if trial.error:
                break  # More requests would only pile up behind it.
    finally:
        report.requests = route.completions
        _judge(prober, report)
    out.print(f"\nThe decode server differs from itself by up to {prober.noise:.2g}.", end=" ")
    out.print(f"The tolerance is {prober.tolerance:.2g}.")
    if report.ok:
        _check_strength(prober, report)


def _refuse_swap(prefill: Endpoint, decode: Endpoint, bootstrap: Endpoint | None) -> None:
    """A swap would kill a stock Mooncake server, and no server shows its role."""
    hosts = [urlsplit(each.url).hostname for each in (prefill, decode, bootstrap or prefill)]
    if hosts[0] != hosts[1] == hosts[2]:
        raise CannotProbe("--prefill and --decode look swapped: --bootstrap is on the host of --decode")
    if pulls.has_loaded(prefill.metrics()) and not pulls.has_loaded(decode.metrics()):
        raise CannotProbe(
            "--prefill and --decode look swapped: only the first has ever loaded KV. "
            "If they are right, send one request through your router first"
        )


def _model(wanted: str | None, sides: tuple[ServerIdentity, ServerIdentity]) -> str:
    prefill, decode = (list(side.models) for side in sides)
    for name in [wanted] if wanted else decode:
        if name in prefill and name in decode:
            return name
    what = repr(wanted) if wanted else "one model"
    raise CannotProbe(f"the servers do not both serve {what}: prefill has {prefill}, and decode has {decode}")


def _lengths(arguments: argparse.Namespace, block_sizes: list[int], model_limit: int) -> list[int]:
    longest = min(model_limit, MAX_TOKENS) - answers.TOKENS - 1
    lengths = sorted(set(arguments.lengths or trials.boundary_lengths(block_sizes, arguments.dcp, longest)))
    if not lengths or lengths[0] < 2 or lengths[-1] > longest:
        raise CannotProbe(f"a prompt must have from 2 to {longest:,} tokens")
    if len(lengths) > MAX_LENGTHS:
        raise CannotProbe(f"that makes {len(lengths)} prompt lengths, and the limit is {MAX_LENGTHS}")
    return lengths


def _describe(trial: LengthTrial) -> str:
    if trial.error or trial.pulled is None:
        return f"{trial.length:,} tokens: {trial.error}"
    return f"{trial.length:,} tokens: pull {trial.pulled.value}, distance {trial.distance:.2g}"


def _judge(prober: Prober, report: ProbeReport) -> None:
    report.noise, report.tolerance = prober.noise, prober.tolerance
    problems = {trial.length: trial.problem(prober.tolerance) for trial in prober.trials}
    report.prompts = [
        {
            "length": trial.length,
            "distance": trial.distance,
            "pull": trial.pulled and trial.pulled.value,
            "problem": problems[trial.length],
        }
        for trial in prober.trials
    ]
    report.failing_lengths = failing = [length for length, problem in problems.items() if problem]
    report.ok = not failing
    if failing:
        others = f" It also fails at {', '.join(map(str, failing[1:]))}." if failing[1:] else ""
        report.summary = f"The pair fails at a prompt length of {failing[0]}: {problems[failing[0]]}.{others}"
    else:
        report.summary = (
            f"The pair is sound at {len(problems)} prompt lengths, in {report.requests} requests."
        )


def _check_strength(prober: Prober, report: ProbeReport) -> None:
    """A check that could not have failed is no pass."""
    evidence = [trial.pulled for trial in prober.trials]
    if PullEvidence.UNKNOWN in evidence:
        raise CannotProbe(
            "the answers agree, but nothing shows that KV was pulled. "
            "The decode server needs vLLM's own /metrics, or --enable-prompt-tokens-details"
        )
    unseen = [length for length, effect in prober.fault_effects.items() if effect <= prober.tolerance]
    if len(unseen) == len(prober.fault_effects):
        raise CannotProbe("a wrong block would move the decode server's answers less than they vary anyway")
    if unseen:
        report.notes.append(
            f"At {unseen[0]} tokens, one wrong block could pass: its effect is within the tolerance"
        )
    if likely := evidence.count(PullEvidence.LIKELY):
        report.notes.append(
            f"Other traffic kept {likely} of the pulls from being told apart. "
            "--enable-prompt-tokens-details on the decode server would settle it"
        )


def _counts(text: str) -> list[int]:
    return [numbers.count(word) for word in re.split(r"[\s,;]+", text.strip(" ,;"))]


def _seconds(text: str) -> float:
    number = re.fullmatch(r"([0-9]*\.?[0-9]+) ?s?", text.strip())
    if not number or not 0 < float(number[1]) <= MAX_TIMEOUT_S:
        raise argparse.ArgumentTypeError(
            f"expected seconds, above 0 and up to {MAX_TIMEOUT_S}, and got {text!r}"
        )
    return float(number[1])


def _key(text: str) -> str:
    key = text.strip().removeprefix("Bearer ")
    if not re.fullmatch(r"[ -~]*", key):
        raise argparse.ArgumentTypeError("the API key must be one line of ASCII")
    return key
