"""`sweepctl ui` as a process."""

import json
import urllib.request

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start_ui(machine, **options):
    process = machine.start("ui", "--port", 0, "--json", **options)
    return process, json.loads(process.stdout.readline())["url"]


def at(url, path, query=""):
    return url.replace("/?", f"/{path}?") + (query and f"&{query}")


def fetch(url):
    with DIRECT.open(url, timeout=60) as response:
        return response.read().decode()
