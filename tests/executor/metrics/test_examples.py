"""The dashboard, the alert rules and the manual name only what a daemon or a gateway serves."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.daemon import ROOT
from tests.executor.metrics.support import Scrape, get, scrape
from tests.stepring.gateway.support import run_gateway

ALERTS = ROOT / "examples/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((ROOT / "examples/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
# Each query, with the text that shows its labels.
QUERIES = [
    *((rule["expr"], str(rule["annotations"])) for rule in RULES),
    *((target["expr"], target["legendFormat"]) for target in TARGETS),
    *((variable["query"], "") for variable in DASHBOARD["templating"]["list"][1:]),
]
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is absent")


def promtool(*arguments, **options):
    result = subprocess.run(
        ["promtool", *arguments], capture_output=True, text=True, timeout=60, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def gateways_scrape(nodes):
    with run_gateway([nodes[0].address]) as api:
        assert api.fetch("/v1/models")[0] == 200
        return Scrape(get(api.address)[1])


def test_each_metric_and_label_that_the_examples_name_exists(daemon, gateways_scrape):
    samples = scrape(daemon).samples + gateways_scrape.samples
    served = {sample.name: set(sample.labels) for sample in samples} | {"up": set()}
    for query, text in QUERIES:
        metrics = set(re.findall(r"\b(?:stepring_\w+|vllm:\w+|up\b)", query))
        assert metrics, query
        assert metrics <= served.keys(), query
        labels = {
            *re.findall(r'(\w+)=~?"', query),
            *re.findall(r"\w+", " ".join(re.findall(r"(?:by|without) \((.*?)\)", query))),
            *re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text),
        }
        for metric in metrics:
            assert labels <= served[metric] | {"instance", "job"}, query


def test_the_manual_lists_exactly_the_metrics(daemon, gateways_scrape):
    parts = (ROOT / "docs/observability.md").read_text().split("## The gateway's metrics")
    texts = scrape(daemon).text.replace(" stepring_", " "), gateways_scrape.text
    for manual, text in zip(parts, texts, strict=True):
        listed = re.findall(r"^\| `([\w:]+)` \| (gauge|counter|histogram) ", manual, re.MULTILINE)
        served = re.findall(r"^# TYPE (?!process_)(\S+) (\w+)", text, re.MULTILINE)
        assert sorted(listed) == sorted(served)


@needs_promtool
def test_prometheus_accepts_the_names_and_the_queries(daemon, gateways_scrape, tmp_path):
    promtool("check", "metrics", input=scrape(daemon).text)
    # Its style rules, but no server, mind the colon in vLLM's names.
    promtool("check", "metrics", input=gateways_scrape.text.replace("vllm:", "vllm_"))
    panels = [
        {"record": f"panel{index}", "expr": target["expr"].replace("$__rate_interval", "1m")}
        for index, target in enumerate(TARGETS)
    ]
    (file := tmp_path / "panels.yml").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": panels}]})
    )
    promtool("check", "rules", ALERTS, file)


@needs_promtool
def test_each_alert_fires_on_its_fault_and_on_nothing_else(tmp_path):
    # A value for each minute: when all is well, then the alert and the values that set it off.
    job, first_token = 'job="stepring-gateway"', "vllm:time_to_first_token_seconds_bucket"
    series = {
        'up{job="stepring"}': ("1x60", "Down", "0x60"),
        'stepring_state{state="paused"}': ("0x60", "NotServing", "1x60"),
        'stepring_state{state="starting"}': ("1x5 0x55", "SlowStart", "1x60"),
        "stepring_requests_in_flight": ("2x60", None, None),
        "stepring_steps_total": ("0+600x60", "Stalled", "600x60"),
        "stepring_faults_total": ("0x45 1 2x14", "FrequentFaults", "0x45 1 2 3x13"),
        "stepring_worker_restarts_total": ("0x45 1 2x14", "WorkerKeepsDying", "0x45 1 2 3x13"),
        "stepring_non_finite_sequences_total": ("0x60", "NonFiniteNumbers", "0x55 1x5"),
        "stepring_recovery_duration_seconds_count": ("0x45 1x15", None, None),
        "stepring_recovery_duration_seconds_sum": ("0x45 9x15", "SlowRecovery", "0x45 200x15"),
        "stepring_step_wait_seconds_count": ("0+600x60", None, None),
        'stepring_step_wait_seconds_bucket{le="+Inf"}': ("0+600x60", None, None),
        'stepring_step_wait_seconds_bucket{le="0.025"}': ("0+600x60", None, None),
        'stepring_step_wait_seconds_bucket{le="0.001"}': ("0+590x60", "DeviceStarved", "0x60"),
        'stepring_kv_pulls_total{outcome="ok"}': ("0+100x60", None, None),
        'stepring_kv_pulls_total{outcome="failed"}': ("0+1x60", "KvPullsFail", "0+20x60"),
        f"up{{{job}}}": ("1x60", "GatewayDown", "0x60"),
        "stepring_gateway_ready": ("1x59 0", "GatewayHasNoDaemon", "1x50 0x10"),
        'stepring_gateway_requests_total{status="200"}': ("0+100x60", None, None),
        'stepring_gateway_requests_total{status="400"}': ("0+20x60", None, None),
        'stepring_gateway_requests_total{status="503"}': ("0+1x60", "GatewayErrors", "0+20x60"),
        'stepring_gateway_requests_total{status="429"}': ("0x58 9 9", "GatewayRefuses", "0+1x60"),
        f"vllm:num_requests_waiting{{{job}}}": ("0x55 9x5", "RequestsQueue", "3x60"),
        'vllm:num_requests_waiting{job="vllm"}': ("3x60", None, None),
        f"vllm:request_success_total{{{job}}}": ("0+100x60", None, None),
        f"vllm:num_preemptions_total{{{job}}}": ("0+1x60", "Preemptions", "0+20x60"),
        f'{first_token}{{{job},le="+Inf"}}': ("0+100x60", None, None),
        f'{first_token}{{{job},le="20.0"}}': ("0+100x60", None, None),
        f'{first_token}{{{job},le="10.0"}}': ("0+99x60", "SlowFirstToken", "0+80x60"),
    }
    alerts = [alert for _, alert, _ in series.values() if alert]
    assert sorted(f"Stepring{alert}" for alert in alerts) == sorted(r["alert"] for r in RULES)

    def case(firing):
        sample = {"labels": f'{{alertname="Stepring{firing}"}}', "value": 1}
        return {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": bad if firing and alert == firing else good}
                for name, (good, alert, bad) in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [sample] if firing else [],
                }
            ],
        }

    tests = {"rule_files": [str(ALERTS)], "tests": [case(each) for each in (None, *alerts)]}
    (file := tmp_path / "tests.yml").write_text(json.dumps(tests))
    promtool("test", "rules", file)
