"""The alert rules, under Prometheus's own tool."""

import re
import subprocess

import pytest

from tools.environments import ROOT

RULES = ROOT / "examples/alerts/kv-patches.rules.yml"
CASES = ROOT / "tests/tools/alerts.yml"


@pytest.fixture(scope="module")
def promtool():
    return subprocess.check_output([ROOT / "tools/system-packages", "promtool"], text=True).strip()


@pytest.mark.parametrize(
    "arguments", [("check", "rules", RULES), ("test", "rules", CASES)], ids=["check", "test"]
)
def test_promtool_passes(promtool, arguments):
    done = subprocess.run([promtool, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_is_seen_to_fire_and_is_in_the_manual():
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    texts = CASES.read_text(), (ROOT / "docs/monitoring.md").read_text()
    assert alerts
    assert [alert for alert in alerts for text in texts if alert not in text] == []
