"""What holds for every command."""

import os
import subprocess
import sys

import pytest

from kv_patches.cli import numbers

PLAN = ["plan", "--prefill", "tp=4", "--decode", "tp=2"]


@pytest.mark.parametrize(
    "arguments", [["status", "--json"], ["explain", "NIXL_ERR_BACKEND"], [*PLAN, "--json"], ["--help"]]
)
def test_a_closed_pipe_ends_a_command_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "kv_patches.cli", *arguments]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, env=buffered)
    os.close(writer)
    assert done.returncode == 141
    assert "BrokenPipe" not in done.stderr


@pytest.mark.parametrize("number", [7, 1_000, 2_500, 4_096, 8_193, 10_000, 16_384, 131_072, 1_000_000])
def test_a_number_is_read_as_it_is_printed(number):
    assert numbers.count(f"{number:,}") == number
    assert numbers.counts(f"{number:,}") == [number]
    assert numbers.counts(f"129, {number:,}") == [129, number]


def test_a_bare_comma_still_parts_a_list():
    assert numbers.counts("65,129") == [65, 129]
    assert numbers.counts("1,129,257") == [1, 129, 257]
