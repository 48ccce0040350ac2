"""A real `mooncake_master` and a real LMCache server, and what a vLLM server needs to use each over TCP."""

import json
import socket
import sys
from pathlib import Path

from tests.e2e.server import Process, environment, free_port


class Master(Process):
    def __init__(self, log):
        self.port = free_port()
        command = [Path(sys.executable).with_name("mooncake_master"), "-rpc_address=127.0.0.1"]
        command += [f"-rpc_port={self.port}", f"-metrics_port={free_port()}"]
        super().__init__(command, environment(), log)
        settings = {
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": f"127.0.0.1:{self.port}",
            "protocol": "tcp",
            "device_name": "",
            "global_segment_size": 256 << 20,
            "local_buffer_size": 64 << 20,
        }
        (file := self.log.with_suffix(".json")).write_text(json.dumps(settings))
        # Without a fixed seed, each server has block hashes of its own.
        self.variables = {"MOONCAKE_CONFIG_PATH": str(file), "PYTHONHASHSEED": "0"}

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def store_connector():
    return {
        "kv_connector": "MooncakeStoreConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lookup_rpc_port": free_port()},
    }


class CacheServer(Process):
    def __init__(self, log, device):
        self.port = free_port()
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--host", "127.0.0.1"]
        command += ["--port", self.port, "--chunk-size", 128 if device == "npu" else 32]
        command += ["--l1-size-gb", 0.25, "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        command += ["--supported-transfer-mode", "auto"]
        super().__init__([*command, "--disable-observability"], environment(device), log)

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def lmcache_connector(cache):
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": cache.port},
    }


def transfer_config(connector):
    return "--kv-transfer-config", json.dumps(connector)
