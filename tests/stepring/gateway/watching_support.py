"""Reads a gateway's headers and metrics."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.executor.metrics.support import Scrape


def ask(api, path, body=None, method=None, **headers):
    """The status, the request's id and the text."""
    headers = {"Authorization": f"Bearer {api.key}"} | headers
    with closing(HTTPConnection(api.address, timeout=30)) as connection:
        data = body and json.dumps({"model": api.model} | body)
        connection.request(method or ("POST" if body else "GET"), path, data, headers)
        response = connection.getresponse()
        return response.status, response.getheader("X-Request-Id"), response.read().decode()


def scrape(api):
    return Scrape(ask(api, "/metrics")[2])


def total_of(scraped, name, **labels):
    wanted = labels.items()
    return sum(s.value for s in scraped.samples if s.name == name and wanted <= s.labels.items())
