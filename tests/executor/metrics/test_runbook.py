"""The runbook says what each alert means."""

import re

import yaml

from tests.daemon import ROOT


def test_it_has_a_row_for_each_alert_and_for_no_other():
    groups = yaml.safe_load((ROOT / "examples/alerts.yml").read_text())["groups"]
    alerts = [rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule]
    section = (ROOT / "docs/operations.md").read_text().split("### Alerts")[1].split("\n#")[0]
    rows = re.findall(r"^\| `(\w+)` \| .+ \| .+ \|$", section, re.MULTILINE)
    assert sorted(f"Stepring{name}" for name in rows) == sorted(alerts)
