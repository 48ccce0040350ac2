"""The dashboard and the alerts, on a real Prometheus that scrapes a NIXL pair through a freeze."""

import asyncio
import json
import re
import subprocess
import time

import httpx
import pytest

pytest.importorskip("vllm")

from tests.e2e import damage, probe, tiny_model
from tests.e2e.pair import NixlPair, NixlServer, ask_all
from tests.e2e.server import FORK, Process, environment, free_port, running
from tools.environments import ROOT

DASHBOARD = json.loads((ROOT / "examples/dashboards/kv-patches.json").read_text())
QUERIES = {
    panel["title"]: [target["expr"] for target in panel["targets"]]
    for panel in DASHBOARD["panels"]
    if panel["type"] != "row"
}
# What Grafana would fill in. The window spans the whole test.
VARIABLES = {"$job": "pair", "$instance": ".*", "$__rate_interval": "10m"}
# A load is overdue after 30 s, so it is slow before it fails.
SETTINGS = {"kv_checksum": "report", "kv_load_timeout": 40}


class Prometheus(Process):
    def __init__(self, servers, folder, log):
        program = subprocess.check_output([ROOT / "tools/system-packages", "prometheus"], text=True).strip()
        targets = [server.url.removeprefix("http://") for server in servers]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [str(ROOT / "examples/alerts/kv-patches.rules.yml")],
            "scrape_configs": [{"job_name": "pair", "static_configs": [{"targets": targets}]}],
        }
        (folder / "config.yml").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{free_port()}"
        command = [program, f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
        super().__init__([*command, f"--web.listen-address={self._address}"], environment(), log)

    def _get(self, path, **params):
        return httpx.get(
            f"http://{self._address}{path}", params=params, timeout=30, trust_env=False, verify=False
        )

    def is_ready(self):
        try:
            return self._get("/-/ready").is_success
        except httpx.TransportError:
            return False

    def query(self, expression, label="instance"):
        """The largest value for each value of the label."""
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        answer = self._get("/api/v1/query", query=expression).json()
        assert answer["status"] == "success", answer
        samples = sorted(answer["data"]["result"], key=lambda each: float(each["value"][1]))
        return {each["metric"].get(label): float(each["value"][1]) for each in samples}

    def panel(self, title, label="instance"):
        return self.query(QUERIES[title][0], label)

    def alerts(self):
        return set(self.query('ALERTS{alertstate="firing"}', "alertname"))

    def catch_up(self):
        """Until both servers have been scraped anew, and the rules have seen that."""
        for series in ("timestamp(kv_patches_info)", "timestamp(instance:kv_patches_requests:rate5m)"):
            newer = f"{series} > {time.time()}"
            self.wait_until(lambda newer=newer: len(self.query(newer)) == 2, series, 120)


@pytest.fixture
def deployment(model, device, logs, tmp_path):
    options = {"device": device, "env": FORK | probe.ENVIRONMENT, "extra": SETTINGS, "lease_s": 120}
    servers = [
        NixlServer(model, role, *damage.ARGUMENTS, log=logs / f"dashboard-{role}.log", **options)
        for role in ("kv_producer", "kv_consumer")
    ]
    with running(*servers, Prometheus(servers, tmp_path, logs / "prometheus.log")) as (*_, prometheus):
        prometheus.catch_up()
        yield NixlPair(*servers), prometheus


def test_the_dashboard_and_the_alerts_follow_a_pair_through_a_freeze(deployment):
    pair, prometheus = deployment
    peer = f"127.0.0.1:{pair.prefill.env['VLLM_NIXL_SIDE_CHANNEL_PORT']}"
    decode = pair.decode.url.removeprefix("http://")
    prompts = iter(tiny_model.prompts(12, 100, 130, seed=50))

    def serve(count):
        assert all(each.tokens for each in ask_all(pair.complete, [next(prompts) for _ in range(count)]))
        prometheus.catch_up()

    def hand_off():
        prompt = next(prompts)
        return asyncio.run(pair.ask_prefill(prompt)).body["kv_transfer_params"], prompt

    # A peer's series begin with its first load, and a rate needs two samples.
    serve(1)
    serve(3)
    assert prometheus.alerts() == set()
    assert prometheus.panel("Arrived loads", "peer")[peer] > 0
    assert prometheus.panel("Bytes transferred")[decode] > 0
    assert prometheus.panel("Transfer time, 99th percentile")[decode] > 0
    assert prometheus.panel("Prompt tokens that were loaded")[decode] > 0.9
    assert prometheus.panel("Failed loads, of requests")[decode] == 0
    assert [prometheus.panel(f"{kind} loads") for kind in ("Failed", "Slow", "Corrupt")] == [{}] * 3

    legs = [hand_off() for _ in range(3)]
    with pair.prefill.frozen():
        assert all(each.failed for each in ask_all(lambda leg: pair.ask_decode(*leg, timeout_s=200), legs))
        prometheus.wait_until(lambda: "KvPatchesLoadsFailed" in prometheus.alerts(), "the alert", 120)
        assert prometheus.panel("Oldest hold", "kind")["load"] > 30
        assert prometheus.panel("Held blocks", "kind")["load"] > 0
    pair.decode.wait_until_empty(120)
    prometheus.catch_up()
    assert [list(prometheus.panel(f"{kind} loads", "peer")) for kind in ("Failed", "Slow")] == [[peer]] * 2
    assert prometheus.panel("Failed loads, of requests")[decode] == pytest.approx(3 / 7, rel=0.2)
    assert prometheus.panel("Overdue transfers")[decode] > 0

    # The hand-off is another prompt's.
    assert asyncio.run(pair.ask_decode(hand_off()[0], next(prompts))).tokens
    damage.start("one bit", pair.decode)
    serve(1)
    assert prometheus.panel("Refused hand-offs, of requests")[decode] > 0
    assert prometheus.panel("Corrupt loads, of checked loads")[decode] > 0
    assert list(prometheus.panel("Corrupt loads", "peer")) == [peer]
    assert "KvPatchesLoadCorrupt" in prometheus.alerts()

    assert [each for queries in QUERIES.values() for each in queries if not prometheus.query(each)] == []
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert prometheus.query(series, label).keys() in ({"pair"}, prometheus.query("up").keys())
    # A rule that names a metric which no server has would never fire.
    rules = (ROOT / "examples/alerts/kv-patches.rules.yml").read_text()
    names = set(re.findall(r"(?:vllm:|instance:|kv_patches_)[\w:]+", rules))
    assert [name for name in names if not prometheus.query(name)] == []
