"""How long `kv-patches explain` takes on a 1 GB log, and how much memory it needs.

The log comes through a pipe. It has a busy server's lines, with many request ids, and a crash at its end.
It is read as the server wrote it, and as Docker saves it from a terminal: in JSON, with colour codes.
In a third log, every fourth line is a fault. Time is the command's CPU time.
"""

import json
import os
import random
import subprocess
import sys

SIZE = 10**9
LIMIT_S, LIMIT_MB = 30, 100
CRASH = "assert num_local_blocks <= len(remote_group)"
FLOOD = "pulling kv_caches for ['cmpl-{id}-0'] failed: Request expired"
LINES = (
    "Received request cmpl-{id}-0: params: SamplingParams(n=1, temperature=0.0, max_tokens={n}), None.",
    'POST /v1/completions HTTP/1.1" 200 OK from 10.0.0.7:{n}',
    "Engine 000: Avg prompt throughput: {n}.0 tokens/s, Running: 12 reqs, GPU KV cache usage: 41.0%",
)


def plain(message):
    return f"(APIServer pid=71) INFO 12-25 09:00:01 [loggers.py:259] {message}\n"


def docker(message):
    prefix = "\x1b[0;36m(APIServer pid=71)\x1b[0m \x1b[32mINFO\x1b[0m \x1b[90m12-25 09:00:01\x1b[0m"
    record = {"log": f"{prefix} \x1b[90m[loggers.py:259]\x1b[0m {message}\r\n", "stream": "stdout"}
    return json.dumps({**record, "time": "2025-12-25T09:00:01.123456789Z"}).replace("<", "\\u003c") + "\n"


def measure(form, lines):
    generator = random.Random(0)
    messages = (line.format(id=generator.randbytes(16).hex(), n=n) for n in range(5000) for line in lines)
    piece = "".join(map(form, messages)).encode()
    command = [sys.executable, "-m", "kv_patches.cli", "explain", "--json", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(-(-SIZE // len(piece))):
            process.stdin.write(piece)
        process.stdin.write(form(CRASH).encode())
        process.stdin.close()
        faults = json.load(process.stdout)["faults"]
        _, _, usage = os.wait4(process.pid, 0)
    assert CRASH in [fault["text"] for fault in faults]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main():
    logs = {
        "plain": (plain, LINES),
        "Docker's JSON": (docker, LINES),
        "full of faults": (plain, (*LINES, FLOOD)),
    }
    figures = {name: measure(*log) for name, log in logs.items()}
    note = "; ".join(f"{name}: {seconds:.1f} s and {mb:.0f} MB" for name, (seconds, mb) in figures.items())
    seconds, mb = map(max, zip(*figures.values(), strict=True))
    common = {"target": 1, "better": "lower"}
    results = [
        {"name": f"Slowest explain of 1 GB, over {LIMIT_S} s", "ratio": seconds / LIMIT_S, **common},
        {
            "name": f"Its most memory, over {LIMIT_MB} MB",
            "ratio": mb / LIMIT_MB,
            **common,
            "note": f"By log, {note}.",
        },
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
