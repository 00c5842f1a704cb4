"""Reads a daemon's metrics as Prometheus would."""

import http.client
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

STEP_SECONDS = 0.01


@dataclass
class Scrape:
    text: str

    def __post_init__(self):
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The value of the one sample that has these labels."""
        wanted = {key: str(value) for key, value in labels.items()}.items()
        [value] = [
            each.value
            for each in self.samples
            if each.name == f"stepring_{name}" and wanted <= each.labels.items()
        ]
        return value


def metrics_address(daemon):
    return daemon.logged("serving metrics")[-1]["address"]


def get(address, path="/metrics", method="GET", tls=None):
    connection = (
        http.client.HTTPSConnection(address, timeout=10, context=tls)
        if tls
        else http.client.HTTPConnection(address, timeout=10)
    )
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(daemon):
    status, text = get(metrics_address(daemon))
    assert status == 200
    return Scrape(text)
