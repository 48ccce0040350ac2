"""Two thinkers and one vocoder, by handle over Mooncake, beside the orchestrated pipeline.

Every test in this folder shares them.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.e2e.omni_standalone.rig import OmniServer, toy, write_model
from tests.e2e.server import START_LIMIT_S, Process, free_port, running

COORDINATOR = Path(__file__).parents[4] / "examples/omni_stages/coordinator.py"


@pytest.fixture(scope="package")
def folder(supported, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("toy") / "model").parent


@pytest.fixture(scope="package")
def servers(folder, device):
    def server(name, *flags, **options):
        return OmniServer(folder / "model", name, toy(), *flags, device=device, **options)

    servers = SimpleNamespace(
        orchestrated=server("orchestrated"),
        thinker=server("thinker", stage=0),
        other_thinker=server("other_thinker", stage=0),
        vocoder=server("vocoder", stage=1),
    )
    with running(*vars(servers).values()):
        yield servers


@pytest.fixture(scope="package")
def coordinator(servers, folder):
    port, thinkers = free_port(), f"{servers.thinker.url},{servers.other_thinker.url}"
    command = [
        sys.executable,
        COORDINATOR,
        "--port",
        port,
        "--stage",
        thinkers,
        "--stage",
        servers.vocoder.url,
    ]
    with (
        running(Process(command, os.environ, folder / "coordinator.log")) as [process],
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        process.wait_until(lambda: "Uvicorn running" in process.output(), "start-up")
        yield client


@pytest.fixture
def thinker(servers):
    return servers.thinker


@pytest.fixture
def vocoder(servers):
    return servers.vocoder


@pytest.fixture
def other_thinker(servers):
    """A test may kill it."""
    server = servers.other_thinker
    if not server.is_ready():
        server.start()
        server.wait_until(server.is_ready, "start-up", START_LIMIT_S)
    return server
