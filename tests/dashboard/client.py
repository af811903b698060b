"""Reads a dashboard as a script would."""

import http.client
import json
import time
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests import harness

# HTML, both quotes, a backslash, a new line, a terminal escape and a right-to-left override.
HOSTILE = "<img src=x onerror=alert(1)>\"'\\\n\x1b[31m\u202e&amp;"
TAMED = "<img src=x onerror=alert(1)>\"'\\\ufffd\ufffd[31m\ufffd&amp;"


def until(condition, what):
    """At a slow pace, since asking a browser or a dashboard is costly."""
    return harness.until(lambda: condition() or time.sleep(0.3), what)


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request(
            method, path, headers={name.replace("_", "-"): one for name, one in headers.items()}
        )
        response = connection.getresponse()
        response.body = response.read()
        return response
    finally:
        connection.close()


def stats(url):
    return json.loads(get(url, "/api/stats").body)


def metrics(url):
    families = text_string_to_metric_families(get(url, "/metrics").body.decode())
    return [sample for family in families for sample in family.samples]
