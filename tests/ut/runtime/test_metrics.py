import os
import textwrap

import pytest

from kv_patches.catalogue import CATALOGUE
from kv_patches.runtime import board, counters, gauges, peers
from tests.ut.builds import python, toy_build

pytest.importorskip("prometheus_client")

SERVER = """
import multiprocessing, os, shutil, signal, subprocess, sys, threading
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, multiprocess
from kv_patches.runtime import VLLM, Hook, Intervention, Patch
from kv_patches.runtime.activation import activate
from kv_patches.runtime.selection import Catalogue

TOYS = Intervention("toys", "")

def load():
    hook = Hook("vllm.core", lambda module: None, ())
    activate(Catalogue((Patch("toy.fault", "", (), VLLM, "", (), {{}}, (hook,)),)), "1")

def work(count=2):
    load()
    import vllm.core
    for _ in range(count):
        TOYS.record("request %r", "secret-id")

def work_and_be_killed():
    work()
    os.kill(os.getpid(), signal.SIGKILL)

def work_and_spawn():
    work()
    start("spawn").join()

def start(method, target=work, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args)
    process.start()
    return process

def clean():
    shutil.rmtree(os.environ["TMPDIR"])
    os.mkdir(os.environ["TMPDIR"])

def toys():
    return REGISTRY.get_sample_value("kv_patches_toys_total")

def scrape():
    print(toys(), REGISTRY.get_sample_value("kv_patches_applied", dict(patch="toy.fault")))

{at_import}
if __name__ == "__main__":
{script}
"""


@pytest.fixture
def server(tmp_path):
    toy_build(tmp_path, core="")
    (tmp_path / "tmp").mkdir()

    def run(script, at_import="", **variables):
        script = textwrap.indent(textwrap.dedent(script), "    ")
        (tmp_path / "server.py").write_text(SERVER.format(script=script, at_import=at_import))
        done = python(tmp_path / "server.py", TMPDIR=str(tmp_path / "tmp"), **variables)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize("registry", ["global", "multiprocess"])
def test_counts_are_summed_over_a_servers_processes_and_no_others(server, tmp_path, registry):
    page = server(f"""
        work()
        start("fork").join()
        start("spawn").join()
        subprocess.run([sys.executable, "-c", "import server; server.work()"], cwd=sys.path[0], check=True)
        registry = REGISTRY
        if {registry == "multiprocess"}:
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry, path=sys.path[0])
        print(generate_latest(registry).decode())
    """).stdout
    assert "kv_patches_toys_total 6.0" in page
    assert "secret-id" not in page
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_cleaner_takes_nothing_from_processes_that_have_gone_or_are_yet_to_come(server, method):
    done = server(f"""
        load()
        scrape()
        start({method!r}, work_and_be_killed).join()
        clean()
        scrape()
        start({method!r}, work_and_spawn).join()
        clean()
        scrape()
    """)
    assert done.stdout.splitlines() == ["0 0", "2 1", "6 1"]


def test_a_process_that_loads_the_plugin_while_it_is_being_spawned_is_counted(server):
    assert server("start('spawn').join(); scrape()", at_import="load()").stdout == "2 1\n"


def test_processes_and_threads_that_count_at_once_lose_nothing_and_no_scrape_falls(server):
    done = server("""
        load()
        workers = [start("fork", work, 20_000) for _ in range(3)]
        workers += [threading.Thread(target=work, args=(20_000,)) for _ in range(2)]
        for thread in workers[3:]:
            thread.start()
        seen = [toys()]
        while any(worker.is_alive() for worker in workers):
            seen.append(toys())
        print(seen == sorted(seen), toys())
    """)
    assert done.stdout == "True 100000\n"


def test_short_lived_forks_do_not_make_the_board_grow(server):
    done = server("""
        load()
        for _ in range(20):
            start("fork").join()
            print(os.path.getsize(os.environ["KV_PATCHES_BOARD"].split()[1]))
        assert toys() == 40
    """)
    assert len(set(done.stdout.split())) == 1


def test_counting_makes_no_call_to_the_system(server):
    done = server("""
        work(0)
        calls = set()
        sys.setprofile(lambda frame, event, function: event == "c_call" and calls.add(function.__module__))
        TOYS.record("first")
        TOYS.record("second")
        sys.setprofile(None)
        print(calls & {"posix", "io", "_io", "fcntl"}, toys())
    """)
    assert done.stdout == "set() 2\n"


def test_an_actor_on_another_node_leaves_the_file_at_the_same_path_alone(server, tmp_path):
    with (tmp_path / "other").open("w") as other:
        board = f"kv-patches-elsewhere /proc/{os.getpid()}/fd/{other.fileno()}"
        assert server("work(); scrape()", KV_PATCHES_BOARD=board, RAY_RAYLET_PID="1").stdout == "2 1\n"
    assert (tmp_path / "other").stat().st_size == 0


def test_an_actor_on_the_same_node_is_counted(server):
    done = server("""
        load()
        env = os.environ | {"RAY_RAYLET_PID": "1"}
        subprocess.run([sys.executable, "-c", "import server; server.work()"], cwd=sys.path[0], env=env)
        scrape()
    """)
    assert done.stdout == "2 1\n"


def test_full_shared_memory_costs_one_warning_and_the_process_still_shows_its_own(server):
    done = server("""
        def full(*_):
            raise OSError("No space left on device")
        os.posix_fallocate = full
        work()
        scrape()
    """)
    assert done.stdout == "2 1\n"
    assert done.stderr.count("/metrics will miss this process's numbers: No space left") == 1


def test_holds_are_summed_over_engine_cores_and_the_oldest_ages_without_a_step(server):
    done = server("""
        import time
        from kv_patches.runtime.gauges import Held, show_held
        load()
        now = time.monotonic()
        show_held("load", Held(1, 5, now - 2))
        start("fork", show_held, "load", Held(2, 7, now - 9)).join()
        time.monotonic = lambda: now + 1
        for kind in ("load", "save"):
            names = ("held_requests", "held_blocks", "oldest_hold_seconds")
            print(*(round(REGISTRY.get_sample_value("kv_patches_" + n, dict(kind=kind))) for n in names))
    """)
    assert done.stdout == "3 12 10\n0 0 0\n"


def test_the_version_is_in_the_metrics_and_in_the_first_line_of_the_log(server):
    done = server("""
        import importlib.metadata, logging
        logging.basicConfig(level="INFO")
        load()
        version = importlib.metadata.version("kv-patches")
        print(version, REGISTRY.get_sample_value("kv_patches_info", dict(version=version)))
    """)
    version, value = done.stdout.split()
    assert value == "1"
    assert f"version {version};" in done.stderr.splitlines()[0]


def test_a_row_has_room_for_every_name():
    counted = sum(len(each.reasons) or 1 for each in counters.INTERVENTIONS.values())
    assert 2 * len(CATALOGUE.patches) + counted + len(gauges.CELLS) <= board.CAPACITY
    assert (peers.LIMIT + 1) * peers.ENTRY.size <= board.BOARD.table().nbytes


def test_a_peer_that_an_engine_core_names_shows_in_the_api_server(server):
    page = server("""
        from kv_patches.runtime.peers import PEERS
        load()
        start("fork", PEERS.count, "failed", dict(remote_host="10.0.0.4", remote_port=5600)).join()
        print(generate_latest().decode())
    """).stdout
    assert 'kv_patches_peer_loads_total{outcome="failed",peer="10.0.0.4:5600",process="1"} 1.0' in page
    assert 'kv_patches_peer_loads_total{outcome="slow",peer="10.0.0.4:5600",process="1"} 0.0' in page


def test_dynamo_gets_the_prefix_for_one_registry_and_other_calls_stay_as_they_are(server, tmp_path):
    (folder := tmp_path / "dynamo/common/utils").mkdir(parents=True)
    (folder / "prometheus.py").write_text(
        "def get_prometheus_expfmt(registry, *args, **kw): print(*args, kw)"
    )
    done = server("""
        from dynamo.common.utils import prometheus
        load()
        for registry in (REGISTRY, CollectorRegistry()):
            prometheus.get_prometheus_expfmt(registry, metric_prefix_filters=["vllm:"])
        prometheus.get_prometheus_expfmt(REGISTRY, metric_prefix_filters=None)
        prometheus.get_prometheus_expfmt(REGISTRY, "vllm:", another=1)
    """)
    assert done.stdout.splitlines() == [
        "{'metric_prefix_filters': ['vllm:', 'kv_patches_']}",
        "{'metric_prefix_filters': ['vllm:']}",
        "{'metric_prefix_filters': None}",
        "vllm: {'another': 1}",
    ]


def test_only_the_first_of_a_kind_is_logged(mocker):
    mocker.patch.dict(counters.INTERVENTIONS)
    logger = mocker.patch.object(counters, "logger")
    intervention = counters.Intervention("toys", "")
    intervention.record("request %r", "first")
    intervention.record("request %r", "second")
    logger.info.assert_called_once_with("kv-patches: first of kv_patches_toys_total: request %r", "first")
