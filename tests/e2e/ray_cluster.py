"""A Ray cluster of one node that stays on loopback, and knows nothing of KV_PATCHES."""

import secrets
import sys
import tempfile
from pathlib import Path

from tests.e2e.server import Process, environment, free_port

# With cluster mode on, Ray finds its address through a public resolver.
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class RayCluster(Process):
    def __init__(self, workers, *, log, device="cpu"):
        # A path to one of Ray's sockets must be short.
        self._folder = tempfile.TemporaryDirectory(prefix="ray")
        home = Path(self._folder.name)
        # Without this file, Ray asks the clouds' metadata services where it runs, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        port = free_port()
        shared = {**ON_LOOPBACK, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.client_env = {**shared, "RAY_ADDRESS": f"127.0.0.1:{port}"}
        command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--port", port]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
        command += ["--temp-dir", home, "--num-cpus=1", f"--object-store-memory={512 << 20}"]
        if device == "cpu":
            # To Ray they are only a number, and an id each. No real GPU has a negative one.
            command += [f"--num-gpus={workers}"]
            shared["CUDA_VISIBLE_DEVICES"] = ",".join(str(-1 - index) for index in range(workers))
        super().__init__(command, environment(device, HOME=str(home), **shared), log)

    def is_ready(self):
        return "Ray runtime started" in self.output()

    def stop(self, grace_s=10):
        super().stop(grace_s)
        self._folder.cleanup()
