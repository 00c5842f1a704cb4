"""What is served over HTTP."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from stepring.gateway.app import create_app
from stepring.gateway.routing import Router

# A query names the values of these labels, so those count too.
ENUMERATED = ("state", "tier", "outcome", "lane")


def metrics(address):
    with build_opener(ProxyHandler({})).open(f"http://{address}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    items = {}
    for family in families:
        labels = {
            f"label {label}={value}" if label in ENUMERATED else f"label {label}"
            for sample in family.samples
            for label, value in sample.labels.items()
        }
        items[family.name + "_total" * (family.type == "counter")] = [family.type, *sorted(labels)]
    return dict(sorted(items.items()))


def routes():
    return {route.path: sorted(route.methods) for route in create_app(Router([])).routes}
