"""The scrape configurations and the dashboard, held to Prometheus's parser, and the alerts to the runbook."""

import re
from contextlib import closing

import pytest
import yaml

from nixl_connector.tools import client
from tests.support.installs import ROOT
from tests.support.monitoring import ALERTS, MONITORING, alert_names, panel_queries, promtool
from tests.unit.router.mocks import RoutedMocks

RELEASED_ALERTS = {
    "KvHandOffsFailing",
    "KvWrongBytes",
    "KvNeverClaimed",
    "KvTransfersSlow",
    "KvBlocksQuarantined",
    "KvSideChannelStrangers",
}


@pytest.mark.slow
def test_prometheus_takes_the_rules():
    assert f"{len(alert_names())} rules found" in promtool("check", "rules", ALERTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prometheus.yaml", "prometheus-kubernetes.yaml"])
def test_prometheus_takes_the_scrape_configuration(tmp_path, name):
    config = yaml.safe_load((MONITORING / name).read_text())
    config["rule_files"] = [str(MONITORING / file) for file in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job.pop("kubernetes_sd_configs", None)  # Debian builds promtool without that kind of discovery.
    (tmp_path / name).write_text(yaml.safe_dump(config))
    assert f"{len(alert_names())} rules found" in promtool("check", "config", tmp_path / name)
    assert job["honor_labels"]


@pytest.mark.slow
def test_prometheus_takes_every_query_of_the_dashboard(tmp_path):
    queries = [query for queries in panel_queries().values() for query in queries]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(queries)} rules found" in promtool("check", "rules", tmp_path / "rules.yaml")


def test_the_router_has_every_series_and_label_value_that_is_named():
    """tests/e2e/test_hand_offs.py does the same for the engines' series."""
    with closing(RoutedMocks()) as routed:
        routed.start()
        client.fetch(f"{routed.url}/v1/completions", {"prompt": "Hello", "stream": True})
        page = client.fetch(f"{routed.url}/metrics")
    text = ALERTS.read_text() + " ".join(query for queries in panel_queries().values() for query in queries)
    selectors = re.findall(r"(nixl_router_\w+)(?:\{(.*?)\})?", text)
    assert selectors
    for name, matchers in selectors:
        samples = client.samples(page, name)
        assert samples, name
        for label, values in re.findall(r'(\w+)[=!~]+"([a-z_|]+)"', matchers):
            assert set(values.split("|")) <= {sample.labels[label] for sample in samples}, name


def test_every_alert_has_a_remedy():
    section = (ROOT / "docs/runbook.md").read_text().partition("## Alerts")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \| [^|]+ \| [^|]+ \|$", section, re.MULTILINE) == alert_names()


def test_released_alerts_keep_their_names():
    assert RELEASED_ALERTS.issubset(alert_names())
