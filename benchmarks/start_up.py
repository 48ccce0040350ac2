"""What turning the package on costs a server's processes, in CPU time and resident memory.

A fresh process imports vLLM's plugin loader, as each process of a server has by then, and calls the
plugin with KV_PATCHES=1. It then spawns another that does the same, as a server spawns its engine cores
and workers. The first reads the engine's source to check every seam, and the later one reuses that
result. Each measures from before the import of the package to the end of the call. A figure is the
median of 5 servers, after one that compiles the package's bytecode, as `pip install` does.
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SERVERS = 5
LIMITS = {"CPU time": (0.2, "s"), "memory": (10, "MB")}


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def turn_on():
    import vllm.plugins  # noqa: F401

    assert "kv_patches" not in sys.modules
    cpu, memory = time.process_time(), resident_mb()
    import kv_patches

    kv_patches.register()
    return {"CPU time": time.process_time() - cpu, "memory": resident_mb() - memory}


def server():
    first = turn_on()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps({"first": first, "later": pool.apply(turn_on)}))


def main():
    env = {name: value for name, value in os.environ.items() if not name.startswith("KV_PATCHES")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "benchmarks.start_up", "server"]
    with tempfile.TemporaryDirectory() as scratch:
        env |= {"KV_PATCHES": "1", "VLLM_LOGGING_LEVEL": "ERROR", "TMPDIR": scratch}
        runs = [subprocess.check_output(command, env=env).splitlines()[-1] for _ in range(1 + SERVERS)][1:]
    results = []
    for what, (limit, unit) in LIMITS.items():
        first, later = (
            statistics.median(json.loads(run)[process][what] for run in runs)
            for process in ("first", "later")
        )
        note = f"Start-up {what}: {first:.2f} {unit} in the first process, {later:.2f} {unit} in a later one."
        print(note)
        name = f"Start-up {what} of a later process, over {limit} {unit}"
        results.append({"name": name, "ratio": later / limit, "target": 1, "better": "lower", "note": note})
    print(json.dumps(results))


if __name__ == "__main__":
    server() if sys.argv[1:] == ["server"] else main()
