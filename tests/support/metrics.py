"""Scraping a daemon, and reading the page with prometheus-client's own parser."""

import re
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

ANY_PORT = "127.0.0.1:0"

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url, **options):
    """The status, the headers and the body."""
    try:
        response = _DIRECT.open(urllib.request.Request(url, **options), timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


def metrics_url(daemon):
    return daemon.wait(lambda: re.search(r"Serving Prometheus at (\S+)\n", daemon.output))[1]


class Page:
    def __init__(self, body):
        self.text = body.decode()
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def where(self, **labels):
        return [sample for sample in self.samples if labels.items() <= sample.labels.items()]

    def values(self, **labels):
        return {sample.name: sample.value for sample in self.where(**labels)}

    def labels(self, name):
        return [sample.labels for sample in self.samples if sample.name == name]


def scrape(daemon, until=lambda page: True):
    url = metrics_url(daemon)
    return daemon.wait(lambda: until(page := Page(get(url)[2])) and page)
