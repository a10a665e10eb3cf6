"""A load client for serve.py. It ends with one line of JSON."""

import argparse
import http.client
import json
import time

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--rows", type=int, default=2048)
parser.add_argument("--requests", type=int, default=400)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

latencies_ms = []
print("load begins")
for number in range(args.requests):
    began_s = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", args.port)
    connection.request("POST", "/infer", json.dumps({"seed": args.seed + number, "rows": args.rows}))
    json.loads(connection.getresponse().read())
    latencies_ms.append(1000 * (time.perf_counter() - began_s))
print("load ends")
print(json.dumps({"rows": args.requests * args.rows, "p99_ms": sorted(latencies_ms)[int(0.99 * args.requests)]}))
