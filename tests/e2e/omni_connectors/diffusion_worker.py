"""Starts as a diffusion worker does, by `worker_main` in a fresh process, with a transfer for its model."""

import inspect
import os
from unittest import mock

from kv_patches.verify.harness.host import ENVIRONMENT

os.environ.update({"KV_PATCHES": "1", **os.environ, **ENVIRONMENT})


def load_model(*_args, **_kwargs):
    from kv_patches.verify.harness.omni_connectors import EDGE, Rig, received

    with Rig() as rig:
        sender, receiver = rig.sender(), rig.receiver()
        receiver.update_sender_info(sender.host, sender.zmq_port, sender_rank=1)
        sender.put(*EDGE, "key", {"text": "the worker pulled from rank 1"})
        print(received(receiver.get(*EDGE, "key", {"sender_rank": 1})), flush=True)
    os._exit(0)


def main():
    from vllm_omni.platforms import current_omni_platform

    # 0.18 names its platform's stream type as the worker is imported, and no platform is present.
    current_omni_platform.Stream = object

    from vllm_omni.diffusion.worker.diffusion_worker import WorkerProc

    from kv_patches.runtime.activation import states

    assert not states(), "the plugin was loaded before the worker started"
    arguments = dict.fromkeys(inspect.signature(WorkerProc.worker_main).parameters, mock.Mock()) | {"rank": 0}
    with mock.patch.object(WorkerProc, "__init__", load_model):
        WorkerProc.worker_main(**arguments)


if __name__ == "__main__":
    main()
