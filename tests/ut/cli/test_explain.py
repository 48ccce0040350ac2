"""The end-to-end tests run `explain` on real servers' logs. These are the forms that such a log takes."""

import gzip
import json
import lzma
import random
import subprocess
import sys
import tracemalloc

import pytest

from kv_patches.cli import explain as command
from kv_patches.cli import main
from kv_patches.cli.logs import search, text
from kv_patches.cli.logs.diagnosis import Unfixed

VLLM = "/usr/lib/python3/dist-packages/vllm"
NIXL = f"{VLLM}/distributed/kv_transfer/kv_connector/v1/nixl/pull_scheduler.py"
ASCEND = "/vllm-workspace/vllm-ascend/vllm_ascend/distributed/kv_transfer/kv_p2p/mooncake_connector.py"
NO_BLOCKS = "assert num_local_blocks <= len(remote_group)"
INVALID = "Got invalid KVTransferParams: {}. This request will not utilize KVTransfer"


def logged(file, *messages):
    return [f"(EngineCore pid=71) ERROR 12-25 09:00:01 [{file}:210] {message}" for message in messages]


def start_up(connector, release="0.26.0"):
    config = f"KVTransferConfig(kv_connector='{connector}', kv_role='kv_consumer')"
    arguments = logged("utils.py", f"non-default args: {{'kv_transfer_config': {config}}}")
    return arguments + logged("core.py", f"Initializing a V1 LLM engine (v{release}) with config: model='m'")


def traceback(path, function, *last):
    frame = f'  File "{path}", line 90, in {function}'
    return logged("core.py", "Traceback (most recent call last):", frame, *last)


CRASH = [
    *start_up("NixlConnector"),
    *traceback(NIXL, "_read_blocks", f"    {NO_BLOCKS}", "AssertionError"),
    *traceback(
        f"{VLLM}/v1/outputs.py",
        "aggregate",
        "AttributeError: 'NoneType' object has no attribute 'finished_sending'",
    ),
]


@pytest.fixture
def explain(tmp_path, capsys):
    def run(log):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else "\n".join(log).encode())
        assert main(["explain", "--json", str(tmp_path / "log")]) == 0
        return json.loads(capsys.readouterr().out)["faults"]

    return run


def patches(faults):
    return {fault["patch"] for fault in faults}


def test_it_gives_the_line_the_cause_the_patch_and_the_side(explain, tmp_path, capsys):
    [fault] = (each for each in explain(CRASH) if each["patch"] == "scheduler.kv-delivery")
    assert (fault["line"], fault["text"], fault["count"]) == (5, NO_BLOCKS, 1)
    assert (fault["side"], fault["connectors"]) == ("prefill", ["NixlConnector"])
    assert "preempted" in fault["cause"]
    main(["explain", str(tmp_path / "log")])
    shown = capsys.readouterr().out
    assert f"log:5: {NO_BLOCKS}\n" in shown
    assert "Patch: scheduler.kv-delivery, on the prefill server." in shown


def as_go_writes(line):
    escaped = json.dumps({"log": line + "\n", "stream": "stderr", "time": "2025-12-25T09:00:01.5Z"})
    return escaped.replace("<", "\\u003c").replace("'", "\\u0027")


def coloured(line):
    """Python 3.13 colours the inside of a traceback's lines."""
    line = line.replace("assert ", "assert \x1b[1;31m").replace("Error: ", "Error\x1b[0m: \x1b[35m")
    return f"\x1b[0;36m{line}\x1b[0m"


def each_line(change, end="\n", encoding="utf-8"):
    return lambda lines: "".join(change(line) + end for line in lines).encode(encoding)


FORMS = {
    "colours": each_line(coloured),
    "syslog": each_line(lambda line: "Dec 25 09:00:01 n1 vllm[7]: " + coloured(line).replace("\x1b", "#033")),
    "kubectl": each_line("[pod/decode-0/vllm] 2025-12-25T09:00:01.123456789Z {}".format),
    "ray": each_line("\x1b[36m(RayWorkerWrapper pid=9, ip=10.0.0.4)\x1b[0m {}".format),
    "docker": each_line(as_go_writes),
    "docker with colours": each_line(lambda line: as_go_writes(coloured(line))),
    "crlf": each_line(str, "\r\n"),
    "powershell": each_line(str, "\r\n", "utf-16"),
    "latin-1": each_line("n\xf8de \xff {}".format, encoding="latin-1"),
    "gzip": lambda lines: gzip.compress(each_line(str)(lines)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_as_people_save_it_gives_the_same_result(explain, form):
    assert explain(FORMS[form](CRASH)) == explain(CRASH) != []


def test_a_traceback_in_one_json_field_is_followed(explain):
    lines = [f'  File "{VLLM}/v1/core/sched/scheduler.py", line 9, in _update_requests_with_invalid_blocks']
    lines += ["    (ids,) = blocks", "ValueError: too many values to unpack (expected 1)"]
    record = json.dumps({"level": "ERROR", "exc_info": "\n".join(lines)})
    for line in (record, as_go_writes(record)):
        [fault] = explain(["{}", line])
        assert (fault["patch"], fault["line"], fault["text"]) == ("worker.failed-loads", 2, lines[-1])


def test_the_result_does_not_depend_on_where_chunks_end(explain, monkeypatch):
    log = [*CRASH, *logged("mooncake_connector.py", "pulling kv_caches for ['a'] failed: no")] * 2
    whole = explain(log)
    assert {fault["count"] for fault in whole} == {2}
    for size in (17, 64, 333):
        monkeypatch.setattr(text, "CHUNK_BYTES", size)
        found = explain(log)
        assert [(each["line"], each["count"]) for each in found] == [(each["line"], 2) for each in whole]


def test_the_same_words_from_another_connector_are_not_its_fault(explain):
    theirs = "worker.mooncake-parameters"
    assert theirs in patches(explain(logged("mooncake_connector.py", INVALID)))
    assert theirs not in patches(explain(logged("pull_scheduler.py", INVALID)))
    assert theirs not in patches(explain([*start_up("NixlConnector"), *logged("scheduler.py", INVALID)]))


def test_the_same_assertion_in_another_engine_is_not_its_fault(explain):
    failed = ("update_state_after_alloc", "    assert num_external_tokens == 0")
    assert "dcp.tp-mapping" in patches(explain(traceback(ASCEND, *failed)))
    assert "dcp.tp-mapping" not in patches(explain(traceback(NIXL, *failed)))


def test_another_process_may_write_into_a_traceback(explain):
    lines = traceback(NIXL, "update_state_after_alloc", "    assert num_external_tokens == 0")
    lines[2:2] = logged("loggers.py", "Avg prompt throughput: 0.0") * 12
    assert "dcp.tp-mapping" not in patches(explain(lines))


def test_an_earlier_traceback_says_nothing_about_the_next(explain):
    earlier = traceback(f"{VLLM}/v1/core/sched/scheduler.py", "_handle_invalid_blocks", "RuntimeError")
    later = traceback("/app/load.py", "main", "ValueError: too many values to unpack (expected 1)")
    assert explain(earlier + later) == []


def test_a_common_error_counts_only_where_it_can_be_the_fault(explain):
    full = ["OSError: [Errno 28] No space left on device"]
    assert explain(full) == []
    assert patches(explain(["Created connector: SharedMemoryConnector", *full])) == {"omni.abort-leak"}
    assert (
        explain(traceback("/app/load.py", "main", "ValueError: too many values to unpack (expected 1)")) == []
    )


@pytest.mark.parametrize("chunk_bytes", [50, 1 << 20])
def test_a_close_that_ends_is_no_hang(explain, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text, "CHUNK_BYTES", chunk_bytes)
    closing, closed = "Closing MooncakeTransferEngineConnector...", "MooncakeTransferEngineConnector closed."
    assert explain([closing, closed]) == []
    [fault] = explain([closing, closed, closing, *["waiting"] * 20])
    assert (fault["patch"], fault["line"]) == ("omni.blocked-receiver", 3)


def test_it_says_when_the_log_shows_that_the_patch_is_there_or_not_needed(explain):
    def advice(*lines):
        [fault] = explain([*lines, "assert request.num_output_placeholders >= 0"])
        return fault["applied"], fault["advice"]

    assert "KV_PATCHES=1" in advice(*start_up("NixlConnector"))[1]
    assert "0.35.0, which does not take the patch" in advice(*start_up("NixlConnector", "0.35.0"))[1]
    assert advice("kv-patches: applied scheduler.stale-output to vllm.v1.core.sched.scheduler")[0]
    assert advice("kv-patches: can act in this server: worker.observer, scheduler.stale-output")[0]
    assert not advice("kv-patches: can act in this server: worker.observer")[0]


def test_a_fault_with_no_patch_is_called_known_and_unfixed(explain, monkeypatch, tmp_path, capsys):
    unfixed = Unfixed("It breaks", "It is brittle", "Be gentle", ("broke ... in two",))
    monkeypatch.setattr(command, "KNOWN", (unfixed,))
    [fault] = explain(["broke", "in two", "it broke clean in two"])
    assert (fault["patch"], fault["line"], fault["advice"]) == (None, 3, "Be gentle")
    main(["explain", str(tmp_path / "log")])
    assert "known and unfixed" in capsys.readouterr().out


def test_every_declared_message_is_found_and_has_a_cause():
    for fault in command.KNOWN:
        for known in (search.KnownLine.of(fault, message) for message in fault.messages):
            context = [fault.engine.package, *(each.name for each in known.connectors)]
            function = known.message.within.removeprefix("in ").replace(" ", "_") or "step"
            lines = traceback(f"/{function}.py", function, known.message.replace("...", "x"))
            alone = search.Search([fault])
            alone.feed("\n".join(context + lines).encode())
            assert known.message in [each.known.message for each in alone.findings()]
            assert known.message.cause or fault.cause, known.message


def test_a_logs_text_does_not_reach_the_terminal_as_commands(explain):
    [fault] = explain([f"\x1b]0;title\x07 Failed to find remote engine_id [bold]\x1b[2J {'x' * 9000}"])
    assert fault["text"].isprintable()
    assert "[bold]" in fault["text"]
    assert len(fault["text"]) < 500


def test_an_unreadable_log_is_named_and_the_others_are_still_read(tmp_path, capsys):
    files = {"a.xz": lzma.compress(b"x"), "cut.gz": gzip.compress(b"x" * 99)[:-9], "good": NO_BLOCKS.encode()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert (
        main(["explain", *(str(tmp_path / name) for name in ("missing", "my logs/decode.log", *files))]) == 2
    )
    shown = capsys.readouterr()
    assert shown.err.count("Cannot read") == 4
    assert "a.xz: it is compressed" in shown.err
    assert "scheduler.kv-delivery" in shown.out


def test_an_empty_log_is_not_taken_for_a_healthy_one(tmp_path, capsys):
    (tmp_path / "log").touch()
    assert main(["explain", str(tmp_path / "log")]) == 0
    assert "log is empty" in capsys.readouterr().err


def test_a_dash_reads_standard_input():
    arguments = [sys.executable, "-m", "kv_patches.cli", "explain", "--json", "-"]
    report = json.loads(subprocess.check_output(arguments, input=NO_BLOCKS.encode()))
    assert "scheduler.kv-delivery" in patches(report["faults"])


def test_a_log_with_no_line_ends_is_not_held_whole(explain, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 1 << 14)
    log = b"\0" * (16 << 20) + NO_BLOCKS.encode()
    tracemalloc.start()
    found = explain(log)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found
    assert peak < 4 << 20


def test_the_sieve_agrees_with_a_plain_search():
    generator = random.Random(0)
    for _ in range(300):
        whole = bytes(generator.choices(b"ab", k=generator.randrange(80)))
        needles = {whole[start : start + generator.randint(1, 40)] for start in range(0, len(whole), 3)}
        needles |= {needle + b"a" for needle in needles}
        has = search.Sieve(needles).over(whole)
        assert set(filter(has, needles)) == {needle for needle in needles if needle in whole}
