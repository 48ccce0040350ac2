"""Check a running prefill/decode pair: is the KV pulled, and does it arrive whole?"""

import argparse
import itertools
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from urllib.parse import urlsplit

from rich.console import Console

from kv_patches.cli import display, numbers
from kv_patches.cli.pairs import answers, client, pulls, trials
from kv_patches.cli.pairs.client import Endpoint, RequestFailed
from kv_patches.cli.pairs.report import ProbeReport
from kv_patches.cli.pairs.route import PairRoute
from kv_patches.cli.pairs.servers import ServerIdentity
from kv_patches.cli.pairs.trials import LengthTrial, Prober

MAX_LENGTHS = 32
MAX_TOKENS = 1 << 20
MAX_TIMEOUT_S = 3600
MAX_REQUESTS = 10_000
MAX_CONCURRENCY = 256
_USUAL_BLOCK_SIZE = 16
_CHECKSUM = "worker.kv-checksum"


class CannotProbe(Exception):
    """It says nothing about whether the pair is sound."""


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
    add("--dcp", type=numbers.counts, default=[], metavar="SIZES", help="DCP sizes other than 1, 2, 4 and 8")
    add("--block-size", type=numbers.count, metavar="TOKENS", help="default: from each server's /metrics")
    add("--lengths", type=numbers.counts, metavar="TOKENS", help="prompt lengths of your own, such as 129,8k")
    add(
        "--requests",
        type=numbers.up_to(MAX_REQUESTS),
        default=1,
        metavar="N",
        help="prompts to send through the pair, of each length in turn (default: one of each)",
    )
    add(
        "--concurrency",
        type=numbers.up_to(MAX_CONCURRENCY),
        default=1,
        metavar="N",
        help="how many of them at a time (default: 1)",
    )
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
    lengths = _lengths(arguments, sizes, sides, report.model)

    route = PairRoute(prefill, decode, bootstrap, report.model)
    route.find_engines()
    prober = Prober(route, max(sizes), all(_CHECKSUM in side.patches for side in sides))
    prober.choose_vocabulary()
    planned = list(itertools.islice(itertools.cycle(lengths), max(arguments.requests, len(lengths))))
    out.print(
        f"Sending {len(planned)} prompts through the pair, {arguments.concurrency} at a time: "
        f"{sum(planned)} tokens in all.\n"
    )
    made: list[LengthTrial] = []
    try:
        with out.status("Waiting for the pair"):
            _try_all(prober, planned, arguments.concurrency, made)
    finally:
        report.requests = route.completions
        report.judge(made)
        report.draw(out)


def _try_all(prober: Prober, lengths: list[int], concurrency: int, made: list[LengthTrial]) -> None:
    """It stops at any error but a failed request's own, since more requests would only pile up behind it."""
    stop = threading.Event()

    def try_one(length: int) -> None:
        if not stop.is_set():
            made.append(trial := prober.try_length(length))
            if trial.error and trial.error.status != 500:
                stop.set()

    with ThreadPoolExecutor(concurrency) as threads:
        try:
            list(threads.map(try_one, lengths))
        finally:
            stop.set()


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


def _lengths(
    arguments: argparse.Namespace, block_sizes: list[int], sides: tuple[ServerIdentity, ...], model: str
) -> list[int]:
    longest = min(MAX_TOKENS, *(side.models[model] or MAX_TOKENS for side in sides)) - answers.TOKENS - 1
    windows = [side.window for side in sides if side.window]
    usual = trials.boundary_lengths(block_sizes, arguments.dcp, longest, windows)
    lengths = sorted(set(arguments.lengths or usual))
    if not lengths or lengths[0] < 2 or lengths[-1] > longest:
        raise CannotProbe(f"a prompt must have from 2 to {longest} tokens")
    if len(lengths) > MAX_LENGTHS:
        raise CannotProbe(f"that makes {len(lengths)} prompt lengths, and the limit is {MAX_LENGTHS}")
    return lengths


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
