"""Reads from a frozen peer through vllm-ascend's transfer engine, with the real Mooncake over TCP.

The peer thaws once the read has returned, or has outlasted the binding's timeout. It prints the read's
result, and whether bytes landed after that.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time

from mooncake import engine as mooncake

SIZE, TIMEOUT_S = 4096, 5


class OverTcp(mooncake.TransferEngine):
    def initialize(self, host, metadata, protocol, device):
        return super().initialize(host, metadata, "tcp", "")


def serve():
    engine, memory = OverTcp(), ctypes.create_string_buffer(b"k" * SIZE, SIZE)
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.register_memory(ctypes.addressof(memory), SIZE) == 0
    print(engine.get_rpc_port(), ctypes.addressof(memory), flush=True)
    sys.stdin.read()


def main():
    from kv_patches.verify.harness import host

    host.prepare()
    from vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine import global_te

    os.environ["MC_TRANSFER_TIMEOUT"], mooncake.TransferEngine = str(TIMEOUT_S), OverTcp
    engine, memory = global_te.get_transfer_engine("127.0.0.1", None), ctypes.create_string_buffer(SIZE)
    global_te.register_buffer([ctypes.addressof(memory)], [SIZE])
    command = [sys.executable, __file__, "serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        port, address = map(int, peer.stdout.readline().split())
        read = f"127.0.0.1:{port}", [ctypes.addressof(memory)], [address], [SIZE]
        assert engine.batch_transfer_sync_read(*read) == 0
        ctypes.memset(memory, 0, SIZE)
        peer.send_signal(signal.SIGSTOP)
        os.waitpid(peer.pid, os.WUNTRACED)
        ended = []
        reading = threading.Thread(
            target=lambda: ended.extend([engine.batch_transfer_sync_read(*read), memory.raw])
        )
        reading.start()
        reading.join(TIMEOUT_S + 2)
        peer.send_signal(signal.SIGCONT)
        reading.join(60)
        deadline = time.monotonic() + 20
        while not all(memory.raw) and time.monotonic() < deadline:
            time.sleep(0.01)
    print(json.dumps({"result": ended[0], "lands_later": memory.raw != ended[1]}))


if __name__ == "__main__":
    serve() if sys.argv[1:] else main()
