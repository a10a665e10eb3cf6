"""Jobs for the stand-in's GPUs that know nothing of sweepctl: jobs.py PROGRAM ARGUMENTS…

Each works on the first GPU of CUDA_VISIBLE_DEVICES. Times are at the top clock.
"""

import bisect
import ctypes
import json
import os
import random
import socket
import sys
import time

GPU = int(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].rpartition("-")[2])  # a UUID ends in the index
LIBRARY = ctypes.CDLL("libnvidia-ml.so.1")


def work(milliseconds):
    LIBRARY.standin_work(GPU, round(1000 * milliseconds))


def items(count, step_ms, burst):
    """A line of 1 kB for each item, and `burst` items in each step."""
    for _ in range(int(count)):
        work(float(step_ms))
        sys.stdout.write(f"item {'x' * 1000}\n" * int(burst))
        sys.stdout.flush()


def train(seconds, host=""):
    """The GPU never waits, unless the host is `computing`. A host that is `listening` has a socket open."""
    with socket.socket() as listener:
        if host == "listening":
            listener.bind(("127.0.0.1", 0))
            listener.listen()
        for _ in range(round(float(seconds) * 5)):
            work(50 if host == "computing" else 200)
            end_s = time.monotonic() + 0.15
            while host == "computing" and time.monotonic() < end_s:
                continue


def steps(seconds):
    """Training that prints its step."""
    for step in range(1, round(float(seconds) * 20) + 1):
        work(50)
        print(f"step {step}")


def answer(seconds):
    """One answer of 500 tokens, with the figures that `ollama run --verbose` prints."""
    began_s = time.monotonic()
    for _ in range(10):
        work(100 * float(seconds))
    rate_hz = 500 / (time.monotonic() - began_s)
    print(f"eval count:    500 token(s)\neval rate:     {rate_hz:.2f} tokens/s", file=sys.stderr)


def loaded(seconds):
    """It sleeps while a worker computes each batch. The worker is forked once the GPU has been opened."""
    for _ in range(5):
        work(200)
    reading, writing = os.pipe()
    steps = round(float(seconds) * 5)
    if os.fork() == 0:
        for _ in range(steps):
            end_s = time.monotonic() + 0.2
            while time.monotonic() < end_s:
                continue
            os.write(writing, b".")
        os._exit(0)
    for _ in range(steps):
        os.read(reading, 1)
        work(80)


def bursts(seconds, path=os.devnull):
    """Bursts of requests of 25 ms that come about as fast as they are served. It writes their latencies to `path`."""
    rng, at_s, arrivals_s = random.Random(0), 0.0, []
    while at_s < float(seconds):
        for _ in range(rng.randint(10, 50)):
            arrivals_s.append(at_s := at_s + rng.expovariate(1 / 0.025))
        at_s += rng.uniform(0.5, 1.5)
    began_s, latencies_s = time.monotonic(), []
    for arrival_s in arrivals_s:
        time.sleep(max(0.0, began_s + arrival_s - time.monotonic()))
        work(25)
        latencies_s.append(time.monotonic() - began_s - arrival_s)
    with open(path, "w") as file:
        json.dump(latencies_s, file)


def cells(count, cell_ms, gap_s, path=os.devnull, *_):
    """A loaded model that works now and then. It writes how long each cell took. More words stand for a kernel's."""
    rng, times_s = random.Random(0), []
    for _ in range(int(count)):
        began_s = time.monotonic()
        work(float(cell_ms))
        times_s.append(time.monotonic() - began_s)
        time.sleep(float(gap_s) * rng.uniform(0.5, 1.5))
    with open(path, "w") as file:
        json.dump(times_s, file)


def serve(port, seconds, rate_hz, request_ms, path=os.devnull):
    """Requests at random, served in turn, with a page like vLLM's. It writes each one's arrival and latency."""
    from prometheus_client import Counter, Gauge, Histogram, start_http_server

    first_token = Histogram("vllm:time_to_first_token_seconds", "", buckets=(0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1))
    tokens, finished = Counter("vllm:generation_tokens", ""), Counter("vllm:request_success", "")
    rng, arrivals_s, latencies_s = random.Random(0), [1.0], []
    while arrivals_s[-1] < float(seconds):
        arrivals_s.append(arrivals_s[-1] + rng.expovariate(float(rate_hz)))
    began_s = time.monotonic()

    def present():
        return bisect.bisect(arrivals_s, time.monotonic() - began_s) - len(latencies_s)

    Gauge("vllm:num_requests_waiting", "").set_function(lambda: max(0, present() - 1))
    Gauge("vllm:num_requests_running", "").set_function(lambda: min(1, present()))
    start_http_server(int(port), "127.0.0.1")
    for arrival_s in arrivals_s:
        time.sleep(max(0.0, began_s + arrival_s - time.monotonic()))
        work(float(request_ms))
        latencies_s.append(time.monotonic() - began_s - arrival_s)
        first_token.observe(latencies_s[-1])
        tokens.inc(10)
        finished.inc()
    with open(path, "w") as file:
        json.dump([arrivals_s, latencies_s], file)


def rank(steps, step_ms, path=os.devnull):
    """One of two ranks that wait for each other after every step. It writes when its steps began and ended."""
    ours = int(os.environ["RANK"])
    for name in ("to-0", "to-1"):
        if not os.path.exists(name):
            os.mkfifo(name)
    hearing, telling = os.open(f"to-{ours}", os.O_RDWR), os.open(f"to-{1 - ours}", os.O_RDWR)

    def meet():
        os.write(telling, b".")
        os.read(hearing, 1)

    meet()
    began_s = time.monotonic()
    for _ in range(int(steps)):
        work(float(step_ms))
        meet()
    with open(path, "w") as file:
        json.dump([began_s, time.monotonic()], file)


if __name__ == "__main__":
    programs = (items, train, steps, answer, loaded, bursts, cells, serve, rank)
    {program.__name__: program for program in programs}[sys.argv[1]](*sys.argv[2:])
