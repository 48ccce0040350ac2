"""Real vllm-ascend servers, and the requests that its proxy would send to a pair of them.

    pair = AscendPair(model, Layout(tp=2, dcp=2), Layout(), logs=folder, device=device)
    with running(*pair.servers):
        answers = ask_all(pair.complete, prompts)

On CPU they run on `npu_on_cpu`. With `device="npu"` that is left out.
"""

import importlib.metadata
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.version import Version

from kv_patches.verify.harness.host import free_ports
from tests.e2e.fork_server import PRELOAD
from tests.e2e.pair import NixlPair
from tests.e2e.server import FORK, Server

RELEASE = Version(importlib.metadata.version("vllm")).release[:2]
BLOCK_SIZE = 128
ON_CPU = {
    **FORK,
    PRELOAD: "tests.e2e.ascend.npu_on_cpu.installed",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")])
    ),
    "VLLM_PLUGINS": "ascend,ascend_kv_connector,ascend_model,kv_patches",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "CUDA_VISIBLE_DEVICES": "",
}
ARGUMENTS = (
    *("--block-size", BLOCK_SIZE, "--max-model-len", 1024, "--kv-cache-memory-bytes", 64 << 20),
    *("--max-num-seqs", 16, "--max-num-batched-tokens", 256),
)


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    dcp: int = 1
    pp: int = 1

    def __str__(self):
        return "".join(f"{name}{size}" for name, size in vars(self).items() if size > 1 or name == "tp")

    @property
    def ranks(self):
        return self.tp * self.pp

    @property
    def arguments(self):
        """The connector moves whole blocks, so DCP must deal tokens out by the block."""
        dcp = ("--decode-context-parallel-size", self.dcp, "--cp-kv-cache-interleave-size", BLOCK_SIZE)
        sizes = ("--tensor-parallel-size", self.tp, "--pipeline-parallel-size", self.pp)
        return *sizes, *(dcp if self.dcp > 1 else ())


ONE_RANK = Layout()


def case(model, *layouts):
    """A test's parameters: a model's name, and a layout for each server."""
    ranks = pytest.mark.devices(max(layout.ranks for layout in layouts))
    return pytest.param(model, *layouts, id="-".join(map(str, (model, *layouts))), marks=ranks)


class AscendServer(Server):
    def __init__(self, model, *arguments, layout=ONE_RANK, connector=None, device="cpu", env=None, **options):
        """`connector` is the value of --kv-transfer-config."""
        transfer = ("--kv-transfer-config", json.dumps(connector)) if connector else ()
        env = {**(ON_CPU if device == "cpu" else {}), **(env or {})}
        arguments = (*ARGUMENTS, *layout.arguments, *transfer, *arguments)
        super().__init__(model, *arguments, device=device, env=env, **options)


def connector_config(name, role, prefill=ONE_RANK, decode=ONE_RANK, **settings):
    """Each rank listens on a port of its own, from `kv_port` on."""
    sizes = {
        "prefill": {"tp_size": prefill.tp, "dp_size": 1, "pp_size": prefill.pp},
        "decode": {"tp_size": decode.tp, "dp_size": 1},
    }
    return {
        "kv_connector": name,
        "kv_role": role,
        "kv_port": free_ports(2 * max(prefill.ranks, decode.ranks)),
        **settings,
        "kv_connector_extra_config": sizes | settings.get("kv_connector_extra_config", {}),
    }


class AscendPair(NixlPair):
    """vllm-ascend's proxy asks one server and then the other, as a router does with NIXL."""

    _numbers = itertools.count()

    def __init__(
        self,
        model,
        prefill=ONE_RANK,
        decode=ONE_RANK,
        *,
        logs,
        connector="MooncakeConnectorV1",
        settings=None,
        prefill_arguments=(),
        decode_arguments=(),
        **options,
    ):
        """`settings` go into both connectors' configs, and `options` to both servers."""
        number = next(self._numbers)

        def server(side, role, layout, arguments):
            config = connector_config(connector, role, prefill, decode, **settings or {})
            log = logs / f"pair{number}-{side}-{layout}.log"
            return AscendServer(model, *arguments, layout=layout, connector=config, log=log, **options)

        super().__init__(
            server("prefill", "kv_producer", prefill, prefill_arguments),
            server("decode", "kv_consumer", decode, decode_arguments),
        )

    async def ask_prefill(self, prompt, timeout_s=60, **fields):
        return await super().ask_prefill(prompt, timeout_s, **{**fields, "min_tokens": 1})
