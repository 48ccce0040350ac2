"""Starts and stops real `vllm serve` processes.

    with running(Server(model, "--tensor-parallel-size", 2, log=folder / "single.log")) as [server]:
        print(server.url, server.metric("vllm:num_preemptions_total"))

Run it under tools/loopback: Mooncake and vLLM's bootstrap server listen on every interface.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kv_patches.verify.harness.host import ENVIRONMENT, free_port
from tests.e2e.fork_server import Forked

MODEL_NAME = "model"
VLLM = str(Path(sys.executable).with_name("vllm"))
START_LIMIT_S = 280

# The harness hides the accelerator and the platform plugins, which a server needs.
HIDING = ("VLLM_PLUGINS", "CUDA_VISIBLE_DEVICES", "TORCH_DEVICE_BACKEND_AUTOLOAD")
COMMON_VARIABLES = {
    **{name: value for name, value in ENVIRONMENT.items() if name not in HIDING},
    "RAY_USAGE_STATS_ENABLED": "0",
    "no_proxy": "127.0.0.1,localhost",
    "GLOO_SOCKET_IFNAME": "lo",
    # vLLM inspects a model class in a process of its own, and keeps the result for one release at a time.
    "VLLM_CACHE_ROOT": str(Path.home() / ".cache/vllm" / Path(sys.prefix).name),
    "PYTHONUNBUFFERED": "1",
}
DEVICE_VARIABLES = {
    # If vLLM sees a GPU, or an empty list of them, it gives CPU tensors to Triton's kernels.
    "cpu": {"TORCH_CPU_PLATFORM": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "CUDA_VISIBLE_DEVICES": "-1"},
    # Triton's attention would round float32 to TF32, and an answer would then depend on its batch.
    "cuda": {"TRITON_F32_DEFAULT": "ieee", "NCCL_SOCKET_IFNAME": "lo"},
    "npu": {},
}
# An answer is compared with another server's, so each device gets the most exact type that it runs.
DEVICE_ARGUMENTS = {
    "cpu": ("--dtype", "float32", "--block-size", "32"),
    "cuda": ("--dtype", "float32", "--block-size", "32", "--gpu-memory-utilization", "0.1"),
    "npu": ("--dtype", "float16", "--block-size", "128", "--gpu-memory-utilization", "0.1"),
}
COMMON_ARGUMENTS = ("--enforce-eager", "--max-model-len", "512", "--kv-cache-memory-bytes", str(256 << 20))

# The server forks its processes, and on CPU is itself forked. Without it, each process imports vLLM anew.
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# On CPU, Triton's interpreter runs the engine's own kernels. The V2 runner and draft tokens need them.
INTERPRET_TRITON = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


class ServerError(Exception):
    """A server did not do what was awaited. The message ends with its log."""


def environment(device="cpu", **variables):
    """For a server's process. This process's choice of plugins and patches does not carry over."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("KV_PATCHES", "VLLM_PLUGINS")
    }
    return {**inherited, **COMMON_VARIABLES, **DEVICE_VARIABLES[device], **variables}


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, env, log):
        self.command, self.env, self.log = [str(word) for word in command], env, Path(log)
        self._process = None

    def start(self):
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                self.command,
                env={**self.env, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def pid(self):
        return self._process.pid

    def output(self):
        return self.log.read_text(errors="replace")

    def is_ready(self):
        return True

    def wait_until(self, condition, what, limit_s=30):
        deadline = time.monotonic() + limit_s
        while not condition():
            if self._process.poll() is not None:
                raise self._error(f"exited with code {self._process.returncode} while waiting for {what}")
            if time.monotonic() > deadline:
                raise self._error(f"waited {limit_s} s for {what}")
            time.sleep(0.1)

    def _error(self, problem):
        return ServerError(f"{problem}. The end of {self.log}:\n{self.output()[-6000:]}")

    def kill(self):
        """Ends every process of the group at once, as a power cut would."""
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """No process of the group runs, and its connections stay open."""
        os.killpg(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.pid, signal.SIGCONT)

    def restart(self):
        """With the same command, and so on the same ports."""
        self.kill()
        self.start()
        self.wait_until(self.is_ready, "start-up", START_LIMIT_S)

    def stop(self, grace_s=3):
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_s)
        self.kill()


class Server(Process):
    def __init__(self, model, *arguments, log, patches="1", device="cpu", env=None, defaults=True):
        """`patches` is the value of KV_PATCHES. `arguments` override the defaults, or replace them all."""
        self.port, self.device = free_port(), device
        self.url = f"http://127.0.0.1:{self.port}"
        command = [VLLM, "serve", model, "--served-model-name", MODEL_NAME]
        command += ["--host", "127.0.0.1", "--port", self.port]
        if defaults:
            command += [*COMMON_ARGUMENTS, *DEVICE_ARGUMENTS[device]]
        super().__init__([*command, *arguments], environment(device, KV_PATCHES=patches, **env or {}), log)

    def start(self):
        forks = FORK.items() <= self.env.items() or self.env.get("TOY_OMNI_FORK")
        if forks and self.device == "cpu" and self.command[0] == VLLM:
            self.log.write_text("")
            self._process = Forked(self.command, self.env, self.log)
        else:
            super().start()

    def get(self, path):
        return httpx.get(self.url + path, timeout=30, trust_env=False, verify=False)

    def is_ready(self):
        try:
            return self.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def metrics(self):
        """Each sample of /metrics by name, summed over its labels."""
        totals = Counter()
        for family in text_string_to_metric_families(self.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def metric(self, name):
        return self.metrics()[name]

    def wait_until_empty(self, limit_s=30):
        self.wait_until(
            lambda: self.metric("vllm:kv_cache_usage_perc") == 0, "all blocks to be free", limit_s
        )


@contextlib.contextmanager
def running(*processes):
    """Starts them side by side, waits until all are ready, and stops them at the end."""
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.stop)
        for process in processes:
            process.wait_until(process.is_ready, "start-up", START_LIMIT_S)
        yield processes
