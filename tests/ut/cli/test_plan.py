import json
import shlex
import subprocess
import sys

import pytest

from kv_patches.cli import main

EXAMPLE = "--prefill tp=4,dcp=2 --decode tp=4,dcp=4 --tokens 1000"


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(arguments):
        try:
            status = main(["plan", *shlex.split(arguments)])
        except SystemExit as stop:
            status = stop.code
        output = capsys.readouterr()
        return status, json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def numbers(runs):
    return sorted(n for run in runs for n in range(run["first"], run["last"] + 1, run["step"]))


def test_it_draws_each_ranks_blocks_and_lists_the_ports(plan):
    status, text = plan(EXAMPLE)
    assert status == 0
    assert ["D1", "attention", "30001", "1,", "5", "2"] in [line.split() for line in text.splitlines()]
    assert "Ports to open on the prefill side: 30000-30003" in text


def test_json_has_the_blocks_in_the_prompt_and_in_both_tables(plan):
    _, report = plan("--prefill tp=2 --decode tp=2,dcp=2 --tokens 17 --block-size 8 --base-port 100 --json")
    found = [
        (read["port"], *(numbers(read[key]) for key in ("blocks", "source_blocks", "destination_blocks")))
        for rank in report["ranks"]
        for read in rank["reads"]
    ]
    assert found == [(100, [0, 2], [0, 2], [0, 1]), (101, [1], [1], [0])]
    assert (report["ports"], report["done_signals"]) == ([100, 101], {"100": 1, "101": 1})


def test_unequal_blocks_and_a_prefix_hit_leave_no_block_out(plan):
    sizes = "--prefill-block-size 24 --block-size 16 --kernel-block-size 8"
    _, report = plan(f"--prefill tp=4,dcp=4 --decode tp=2,dcp=2 {sizes} --tokens 2000 --cached 70 --json")
    runs = [run for rank in report["ranks"] for read in rank["reads"] for run in read["blocks"]]
    assert (report["cached"], numbers(runs)) == (64, list(range(8, 250)))


def test_ports_cover_every_dp_replica_and_the_plan_reads_one(plan):
    _, report = plan("--prefill tp=2,pp=2,dp=3 --decode tp=2 --dp-rank 1 --json")
    assert report["ports"] == list(range(30000, 30012))
    assert list(report["done_signals"]) == ["30004", "30005", "30006", "30007"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--cache sparse", {("attention", 0, 1), ("indexer", 0, 1)}),
        ("--heads 2", {("attention", 0, 2), ("attention", 1, 2)}),
        ("--cache 'MLA + KDA'", {("attention", 0, 1), ("state", 0, 2), ("state", 1, 2)}),
    ],
)
def test_cache_kinds(plan, options, expected):
    _, report = plan(f"--prefill tp=2 --decode tp=1 {options} --json")
    assert {(r["cache"], r["head_offset"], r["head_parts"]) for r in report["ranks"][0]["reads"]} == expected


def test_a_whole_prompt_hit_only_releases(plan):
    assert "Nothing is read" in plan(f"{EXAMPLE} --cached 1000")[1]


@pytest.mark.parametrize(
    "options", ["--decode tp=16", "--decode tp=16,dcp=16 --cache sparse", "--decode tp=8,dcp=2"]
)
def test_tp_16_and_a_million_tokens_fit_a_screen(plan, options):
    status, text = plan(f"--prefill tp=16,dcp=16 {options} --tokens 1000000")
    assert status == 0
    assert len(text.splitlines()) < 70
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    "typed",
    [
        "--prefill TP4/DCP2 --decode 'tp = 4, dcp = 4' --tokens 1k",
        "--prefill 'dcp:2 tp_size:4' --decode 'TP=4;DCP=4,' --tokens 1,000 --cache MLA",
    ],
)
def test_sizes_as_people_type_them(plan, typed):
    assert plan(typed) == plan(EXAMPLE)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--prefill tp=4,dcp=3 --decode tp=1", "does not divide its TP (4)"),
        ("--prefill tp=2 --decode tp=4", "at least the decode TP"),
        ("--prefill tp=4,dcp=2 --decode tp=4 --cache gqa", "share a KV head"),
        ("--prefill tp=4,dcp=2 --decode tp=4 --cache sparse", "1 or equal to its TP"),
        ("--prefill tp=3 --decode tp=2 --cache mamba", "multiple of the decode TP"),
        ("--prefill tp=4 --decode tp=4 --base-port 65534", "past 65535"),
    ],
)
def test_it_says_why_a_layout_cannot_work(plan, arguments, reason):
    status, text = plan(arguments)
    assert status == 1
    assert reason in text
    status, report = plan(f"{arguments} --json")
    assert (status, report["ok"]) == (1, False)
    assert reason in report["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--prefill tq=4", "'tq' is not one of"),
        ("--prefill tp=0", "from 1 to 64"),
        ("--prefill tp=-4", "expected sizes"),
        ("--prefill tp=2.5", "expected sizes"),
        ("--prefill tp=2,tp=4", "given twice"),
        ("--prefill ''", "expected sizes"),
        ("--tokens many", "expected a whole number"),
        ("--tokens 0", "at least 1"),
        ("--tokens 999999m", "limit"),
        ("--cached 1001", "more than --tokens"),
        ("--cache '[bold]'", "'[bold]'"),
        ("--cache mla --heads 8", "one KV head"),
        ("--dp-rank 1", "must be below"),
    ],
)
def test_bad_input_names_its_cause(plan, arguments, message):
    status, text = plan(f"{EXAMPLE} {arguments}")
    assert status == 2
    assert message in text


def test_it_imports_no_engine():
    script = (
        f"import sys; from kv_patches.cli import main; main(['plan', *{EXAMPLE!r}.split()]);"
        "assert not {'vllm', 'vllm_ascend', 'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(("decode", "code"), [("tp=2", 0), ("tp=4", 1)])
def test_a_plan_and_a_refusal_say_whose_rules_they_are(plan, decode, code):
    status, text = plan(f"--prefill tp=2 --decode {decode}")
    assert status == code
    assert "vllm-ascend's MooncakeConnectorV1" in text
    assert "NIXL and vLLM's own MooncakeConnector have other rules" in text
    assert plan(f"--prefill tp=2 --decode {decode} --json")[1]["connector"] == "MooncakeConnectorV1"
