"""Forks `vllm serve` from one process that has imported vLLM, which saves most of a server's start.

That process has not loaded vLLM's plugins, so each server loads them itself, under its own KV_PATCHES.
It runs this file as a script, and of the project imports only what `PRELOAD` names.
"""

import contextlib
import gc
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time

# The variable names a module to import before vLLM.
PRELOAD = "FORK_SERVER_PRELOAD"
# They take effect during the imports, so servers that differ in one of them cannot share a parent.
READ_AT_IMPORT = (
    "CUDA_VISIBLE_DEVICES",
    "TORCH_CPU_PLATFORM",
    "TOY_OMNI_PIPELINE",
    "TRITON_INTERPRET",
    "VLLM_LOGGING_LEVEL",
    "VLLM_PLUGINS",
)
# A release that lacks one of them does without it.
MODULES = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.collect_env",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.llama",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu_model_runner",
)
OMNI_MODULES = ("vllm_omni.entrypoints.cli.main", "vllm_omni.entrypoints.cli.serve")

_parents = {}


class Parent:
    """The process with the imports. When this process ends, it kills its servers and ends too."""

    def __init__(self, modules, env):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, __file__, *modules],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            if not (reply := self._process.stdout.readline()):
                raise RuntimeError("The process that forks the servers has ended. Its error is on stderr.")
            return json.loads(reply)


class Forked:
    """A `vllm` command in a process group of its own, with as much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, env, log):
        modules = (*env.get(PRELOAD, "").split(), *MODULES, *(OMNI_MODULES if "--omni" in command else ()))
        key = (modules, *map(env.get, READ_AT_IMPORT))
        if key not in _parents:
            _parents[key] = Parent(modules, env)
        self._parent, self.returncode = _parents[key], None
        self.pid = self._parent.ask(command=command, env=env, log=os.path.abspath(log), folder=os.getcwd())

    def poll(self):
        if self.returncode is None:
            self.returncode = self._parent.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired("vllm", timeout)
            time.sleep(0.05)
        return self.returncode

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


def _import(modules):
    for module in modules:
        if importlib.util.find_spec(module):
            importlib.import_module(module)
    assert not sys.modules["vllm.plugins"].plugins_loaded, "an import has loaded vLLM's plugins"
    # A server collects garbage several times as it starts, and need not walk the imports for that.
    gc.collect()
    gc.freeze()


def _fork_on_request(replies):
    """Returns only in a child, with the request that it is to run."""
    children = set()
    try:
        for request in map(json.loads, sys.stdin):
            if "poll" in request:
                ended, status = os.waitpid(request["poll"], os.WNOHANG)
                children.discard(ended)
                reply = os.waitstatus_to_exitcode(status) if ended else None
            elif reply := _fork_into_new_session():
                children.add(reply)
            else:
                children.clear()
                return request
            print(json.dumps(reply), file=replies, flush=True)
    finally:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
    os._exit(0)


def _fork_into_new_session():
    """As `os.fork`, but by the time that the parent goes on, the child's group can be signalled."""
    sys.stdout.flush()
    if not (child := os.fork()):
        os.setsid()
    while child and os.getpgid(child) != child:
        time.sleep(0.001)
    return child


def _run(command, env, log, folder):
    with open(os.devnull) as nothing, open(log, "w") as output:
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = command
    sys.exit(sys.modules["vllm.entrypoints.cli.main"].main())


def _main():
    del sys.path[0]  # This file's folder.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        # What the first server was given must not reach the others. What the imports set does.
        given, paths = dict(os.environ), os.environ.get("PYTHONPATH", "").split(os.pathsep)
        _import(sys.argv[1:])
        for name, _ in given.items() & os.environ.items():
            del os.environ[name]
        sys.path[:] = (path for path in sys.path if path not in paths)
        request = _fork_on_request(replies)
    _run(**request)


if __name__ == "__main__":
    _main()
