import pytest

from tests.ut.builds import python

pytest.importorskip("prometheus_client")

SERVER = """
import multiprocessing, os, subprocess, sys
import kv_patches
from kv_patches.scheduler.stale_output import KEPT

def work():
    kv_patches.register()
    KEPT.record("request %r", "secret-id")
    KEPT.record("request %r", "secret-id")

if __name__ == "__main__":
    work()
    if len(sys.argv) > 1:
        for method in ("fork", "spawn"):
            process = multiprocessing.get_context(method).Process(target=work)
            process.start()
            process.join()
        subprocess.run([sys.executable, __file__], check=True)  # Another server, with counts of its own.
        from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, multiprocess
        registry = REGISTRY
        if sys.argv[1] == "multiprocess":
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry, os.path.dirname(__file__))
        print(generate_latest(registry).decode())
"""


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "tmp").mkdir()
    return lambda *arguments: python(
        tmp_path / "server.py", *arguments, KV_PATCHES="1", TMPDIR=str(tmp_path / "tmp")
    )


@pytest.mark.parametrize("registry", ["global", "multiprocess"])
def test_counts_are_summed_over_a_servers_processes_and_no_others(server, tmp_path, registry):
    page = server(registry).stdout
    assert "kv_patches_stale_outputs_kept_total 6.0" in page
    assert "kv_patches_stale_outputs_dropped_total 0.0" in page
    assert "secret-id" not in page
    assert not list((tmp_path / "tmp").iterdir())


def test_only_the_first_of_a_kind_is_logged(mocker):
    from kv_patches.runtime import counters

    mocker.patch.dict(counters.INTERVENTIONS)
    logger = mocker.patch.object(counters, "logger")
    intervention = counters.Intervention("toys", "")
    intervention.record("request %r", "first")
    intervention.record("request %r", "second")
    logger.info.assert_called_once_with("kv-patches: first of kv_patches_toys_total: request %r", "first")


def test_a_board_that_cannot_be_written_costs_one_warning(mocker, tmp_path):
    from kv_patches.runtime import board

    mocker.patch.dict("os.environ", {board.VARIABLE: str(tmp_path / "absent/board"), "RAY_RAYLET_PID": "1"})
    logger = mocker.patch.object(board, "logger")
    unwritable = board.Board()
    unwritable.open()
    unwritable.post("toys", 1)
    unwritable.post("toys", 2)
    assert logger.warning.call_count == 1
    assert not unwritable.totals()
