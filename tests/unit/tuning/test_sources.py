"""Each source of a job's own figures, fed by the library that real jobs use where there is one."""

import io
import os

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from orchestrator.errors import InputError
from orchestrator.tuning.records import Latencies, Served
from orchestrator.tuning.sources.choice import PaceOptions
from orchestrator.tuning.sources.counted import Counts
from orchestrator.tuning.sources.printed import LogFollower, PrintedWork
from orchestrator.tuning.sources.scraped import PageReader, page_at, seconds_in_unit_of, slo_from
from orchestrator.tuning.sources.source import JobReport


def test_printed_work_is_unknown_then_counted_and_zero_between_lines():
    source = PrintedWork(r"step (\d+)", "a log")
    hear = source.hearer()
    hear(b"loading\nstep 100\n", 1.0)
    assert source.take()[:2] == (None, None), "a resumed job's first count is no work"
    hear(b"step 110\n", 2.0)
    hear(b"step 120\nstep 1", 3.0)
    assert source.take()[:2] == (10, 3.0)
    assert source.take()[:2] == (0, None)
    hear(b"30\n", 4.0)
    assert source.take()[:2] == (10, 4.0)
    assert source.notes() == []


def test_a_count_that_starts_again_leaves_the_work_in_between_unknown():
    source = PrintedWork(r"step (\d+)", "a log")
    hear = source.hearer()
    works = []
    for t_s, step in enumerate([1, 2, 3, 4, 1, 2, 3, 4]):
        hear(b"step %d\n" % step, t_s)
        works.append(source.take().work)
    assert works == [None, 0, 1, 1, 0, None, 1, 1]


def test_a_real_progress_bar_is_counted():
    tqdm = pytest.importorskip("tqdm")
    source, screen = PrintedWork(r"(\d+)/\d+ \[", "a log"), io.StringIO()
    hear = source.hearer()
    with tqdm.tqdm(total=500, file=screen, mininterval=0, miniters=1) as bar:
        for t_s in range(50):
            drawn = screen.tell()
            bar.update(7)
            hear(screen.getvalue()[drawn:].encode(), t_s)
    assert source.take()[:2] == (7 * 48, 49)


def test_each_printed_line_is_charged_once():
    source = PrintedWork("step (\\d+)", "the output")
    source.hearer()(b"noise\n" * 1000, 1.0)
    assert (source.take().printing_s, source.take().printing_s) == (pytest.approx(0.002), 0)


@pytest.mark.parametrize(
    ("pattern", "text", "note"),
    [(r"step (\d+)", b"epoch 1\n", "matched nothing"), (r"rate (\d+)", b"rate 9\nrate 9\nrate 8\n", "never rose")],
)
def test_a_pattern_that_gives_no_work_is_explained(pattern, text, note):
    source = PrintedWork(pattern, "a log")
    source.hearer()(text, 0.0)
    assert source.take().work is None
    assert note in source.notes()[0]


def test_a_log_is_followed_from_now_through_truncation_and_rotation(tmp_path):
    path = tmp_path / "job.log"
    path.write_text("long ago\n")
    follower = LogFollower(path)
    assert follower.read() == b""
    with path.open("a") as file:
        file.write("added\n")
    assert follower.read() == b"added\n"
    path.write_text("cut\n")
    assert follower.read() == b"cut\n"
    path.rename(tmp_path / "job.log.1")
    assert follower.read() == b""
    path.write_text("a longer new file\n")
    assert follower.read() == b"a longer new file\n"
    follower.close()


def test_a_log_may_appear_later_but_must_be_a_plain_file(tmp_path):
    follower = LogFollower(tmp_path / "later.log")
    assert follower.read() == b""
    (tmp_path / "later.log").write_text("first\n")
    assert follower.read() == b"first\n"
    follower.close()
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        with pytest.raises(InputError, match="not a plain file"):
            LogFollower(path)


def test_a_jobs_only_count_is_its_work_and_a_second_makes_that_unknown():
    source = Counts(None, {"loss"})
    source.hear(b"begin 1.0 epoch\nmetric 32.0 images\nmetric 0.5 loss\nmetric nan images\nmetric 3", 1.0)
    source.hear(b"2.0 images\n", 2.0)
    assert source.take() == JobReport(64, 2.0, metrics={"loss": 0.5})
    source.hear(b"metric 1 errors\nmetric 32 images\n", 3.0)
    assert source.take() == JobReport()
    assert "--work" in source.notes()[0]


def test_a_named_count_is_taken_among_others_or_missed_aloud():
    heard = b"metric 1 errors\nmetric 32 images\n"
    named, misspelt = Counts("images"), Counts("imgs")
    for source in (named, misspelt):
        source.hear(heard, 1.0)
    assert (named.take().work, named.notes()) == (32, [])
    assert misspelt.take().work is None
    assert misspelt.notes() == ["--work: the job never counted 'imgs'. It counted errors; images."]


class Server:
    def __init__(self):
        self.registry = CollectorRegistry()
        self.tokens = Counter("vllm:generation_tokens", "", ["engine", "model_name"], registry=self.registry)
        self.latency = Histogram("vllm:e2e_request_latency_seconds", "", registry=self.registry)
        self.waiting = Gauge("vllm:num_requests_waiting", "", registry=self.registry)
        for engine in "01":
            self.tokens.labels(engine, 'a "model" {x} 7\n').inc(1000)

    def page(self):
        return generate_latest(self.registry).decode()


def test_a_servers_tokens_latency_and_gauges_are_read_between_two_pages():
    server = Server()
    reader = PageReader(None, "vllm:e2e_request_latency_seconds", {"vllm_num_requests_waiting"})
    server.latency.observe(100)
    reader.read(server.page(), 1.0)
    assert reader.take() == JobReport(metrics={"vllm_num_requests_waiting": 0}, served=Served(waiting=0))
    server.tokens.labels("0", "another").inc(30)
    server.tokens.labels("1", "another").inc(12)
    server.waiting.set(3)
    for latency_s in (0.2, 0.4):
        server.latency.observe(latency_s)
    reader.read(server.page(), 1.5)
    assert reader.take() == JobReport(
        42, 1.5, pytest.approx(0.3), {"vllm_num_requests_waiting": 3}, Served(tokens=42, waiting=3)
    )
    reader.read(server.page(), 2.0)
    assert reader.take()[:3] == (0, None, None), "no request finished, so there is no latency"
    assert reader.notes() == []


def test_a_server_that_restarts_or_stops_answering_has_unknown_work():
    reader = PageReader("steps", None)
    for t_s, total in enumerate([50, 60, 5]):
        reader.read(f"steps_total {total}\nsteps_total_of_others 1e9\n", t_s)
    assert reader.take().work is None
    reader.read("steps_total 8\n", 3.0)
    assert reader.take().work == 3
    reader.miss()
    reader.read("steps_total 900\n", 60.0)
    assert reader.take().work is None


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("8000", "http://localhost:8000/metrics"),
        ("127.0.0.1:9090", "http://127.0.0.1:9090/metrics"),
        ("http://[::1]:8002/stats?format=text", "http://[::1]:8002/stats?format=text"),
    ],
)
def test_a_page_is_named_by_port_address_or_url(text, url):
    assert str(page_at(text)) == url


@pytest.mark.parametrize("text", ["", "99999", "node7.invalid:8000", "https://localhost", "localhost:1/a b", "[::1"])
def test_any_other_address_is_refused_before_it_is_used(text):
    with pytest.raises(InputError, match="--metrics"):
        page_at(text)


@pytest.mark.parametrize(
    ("options", "attached", "words"),
    [
        ({"progress": "(unclosed"}, False, "not a regular expression"),
        ({"progress": "x"}, True, "--log"),
        ({"log": "job.log"}, False, "--progress"),
        ({"progress": "x", "metrics": "8000"}, False, "one source"),
        ({"latency": "seconds"}, False, "--metrics"),
        ({"slo": ("ttft p99 < 1s",)}, False, "--metrics"),
        ({"slo": ("ttft p99 < 1s",), "metrics": "8000", "server": False}, False, "--no-server"),
        ({"work": "images"}, True, "cannot be heard"),
    ],
)
def test_sources_that_cannot_work_are_refused(options, attached, words):
    with pytest.raises(InputError, match=words):
        PaceOptions(**options).check(attached)


def test_a_metrics_page_marks_a_server_unless_the_user_says_otherwise():
    assert PaceOptions().serves is None
    assert PaceOptions(metrics="8000").serves is True
    assert PaceOptions(metrics="8000", server=False).serves is False


def test_output_that_came_too_fast_is_an_unknown_count_and_not_a_small_one():
    source = PrintedWork("item", "a log")
    hear = source.hearer()
    hear(b"item\n" * 3, 1.0, False)
    hear(b"item\n" * 3, 2.0, False)
    assert source.take().work == 3
    hear(b"item\n" * 400 + b"it", 3.0, True)
    hear(b"em\nitem\n", 3.1, False)
    hear(b"item\n", 3.2, False)
    assert source.take().work is None
    hear(b"item\n" * 5, 4.0, False)
    assert source.take().work == 5
    assert "too fast" in source.notes()[0]


TRITON = """# TYPE nv_inference_request_success counter
nv_inference_request_success{{model="a",version="1"}} {}
# TYPE nv_inference_request_duration_us counter
nv_inference_request_duration_us{{model="a",version="1"}} {}
"""


def test_tritons_counter_of_microseconds_is_divided_by_its_requests():
    reader = PageReader(None, "nv_inference_request_duration_us")
    reader.read(TRITON.format(100, 9_000_000), 1.0)
    assert reader.take().latency_s is None
    reader.read(TRITON.format(104, 9_100_000), 1.5)
    assert reader.take().latency_s == pytest.approx(0.025)


def test_a_counter_with_nothing_to_divide_it_by_is_no_latency():
    registry = CollectorRegistry()
    spent, reader = Counter("busy_seconds", "", registry=registry), PageReader(None, "busy_seconds")
    for t_s in range(3):
        spent.inc(2)
        reader.read(generate_latest(registry).decode(), t_s)
        assert reader.take().latency_s is None
    assert "is a counter" in reader.notes()[-1]


def test_a_histogram_of_milliseconds_gives_seconds_and_a_rule_on_it_says_that_it_judges_the_mean():
    registry = CollectorRegistry()
    histogram = Histogram("first_response_ms", "", registry=registry)
    reader = PageReader(None, "first_response_ms", {"first_response_ms"})
    for t_s in range(2):
        histogram.observe(40)
        reader.read(generate_latest(registry).decode(), t_s)
    assert reader.take()[2:4] == (pytest.approx(0.04), {"first_response_ms": 40})
    assert "judges its mean" in reader.notes()[0]


@pytest.mark.parametrize(
    "name",
    [
        "vllm:avg_generation_throughput_toks_per_s",
        "sglang:gen_throughput",
        "llamacpp:predicted_tokens_seconds",
        "vllm:request_prompt_tokens",
        "vllm:num_requests_waiting",
        "requests_per_second",
    ],
)
def test_a_rate_or_a_size_is_refused_as_a_latency(name):
    with pytest.raises(InputError, match="not the name of a time"):
        PaceOptions(metrics="8000", latency=name).check(attached=False)


@pytest.mark.parametrize(
    "name", ["vllm:time_per_output_token_seconds", "tgi_request_duration", "sglang:inter_token_latency_seconds"]
)
def test_a_time_is_taken_as_a_latency(name):
    assert seconds_in_unit_of(name) == 1


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("ttft p99 < 500ms", ("ttft", 99, 0.5)),
        ("p99 ttft ≤ 500 ms", ("ttft", 99, 0.5)),
        (" ITL  P99.9<=50 MS ", ("itl", 99.9, 0.05)),
        ("my:queue_time_seconds_bucket p50 < 1m30s", ("my:queue_time_seconds", 50, 90)),
    ],
)
def test_an_objective_is_read_as_people_type_it(text, parts):
    assert slo_from(text)[1:] == parts


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ttft p99",
        "ttft p99 < 500",
        "ttft p100 < 1s",
        "ttft p0 < 1s",
        "ttft p99 > 1s",
        "ttft p99 < 0s",
        "tokens p9 < 1s",
        "ttft p99 < 500m",
        "ttft p0.99 < 1s",
        'ttft{model="big"} p99 < 1s',
        "ttft p99 < 500ms, itl p95 < 50ms",
    ],
)
def test_an_objective_that_is_unclear_is_refused(text):
    with pytest.raises(InputError, match="--slo"):
        slo_from(text)


PAGES = {
    "vLLM": ("vllm:time_to_first_token_seconds", "ttft", 1, "vllm:generation_tokens", "vllm:num_requests_waiting"),
    "SGLang": ("sglang:inter_token_latency_seconds", "itl", 1, "sglang:generation_tokens", "sglang:num_queue_reqs"),
    "TGI": ("tgi_request_duration", "e2e", 1, None, "tgi_queue_size"),
    "Triton": ("nv_inference_first_response_histogram_ms", "ttft", 1000, None, "nv_inference_pending_request_count"),
}


@pytest.mark.parametrize("engine", PAGES)
def test_a_known_server_is_judged_by_the_last_bucket_within_the_threshold(engine):
    name, metric, per_s, tokens, waiting = PAGES[engine]
    registry, reader = CollectorRegistry(), PageReader(None, None, slos=[slo_from(f"{metric} p99 < 600ms")])
    edges = [per_s * edge_s for edge_s in (0.1, 0.25, 0.5, 0.75)]
    histogram = Histogram(name, "", ["model"], buckets=edges, registry=registry)
    counter = Counter(tokens or "other", "", registry=registry)
    Gauge(waiting, "", registry=registry).set(2)
    for t_s, latencies_s in enumerate(([9], [0.05, 0.3], [0.55, 0.7])):
        for model, latency_s in zip("ab", latencies_s, strict=False):
            histogram.labels(model).observe(per_s * latency_s)
        counter.inc(5)
        reader.read(generate_latest(registry).decode(), t_s)
    served = reader.take().served
    assert (reader.engine_name, served.waiting) == (engine, 2)
    assert reader.notes() == [
        "--slo: the objectives are on the requests of 2 models together, so one with few requests may miss them."
    ]
    assert served.latencies == (Latencies(total=4, late=2, near=3, edge_s=0.5),)
    assert served.tokens == (10 if tokens else None)


def test_sglangs_live_count_is_of_decoded_tokens_on_its_first_rank():
    registry, reader = CollectorRegistry(), PageReader(None, None)
    tokens = Counter("sglang:realtime_tokens", "", ["mode", "tp_rank"], registry=registry)
    Counter("sglang:generation_tokens", "", registry=registry)
    for t_s in range(2):
        for rank in "01":
            tokens.labels("decode", rank).inc(7)
            tokens.labels("prefill_compute", rank).inc(900)
        reader.read(generate_latest(registry).decode(), t_s)
    told = reader.take()
    assert (told.work, told.served.prompt_tokens) == (7, 900)


def test_llama_cpp_gives_its_tokens_and_their_mean_time_but_no_percentile():
    reader = PageReader(None, "itl", slos=[slo_from("ttft p99 < 1s")])
    for t_s in range(2):
        page = f"llamacpp:tokens_predicted_total {40 * t_s}\nllamacpp:tokens_predicted_seconds_total {2 * t_s}\n"
        reader.read(page + "llamacpp:requests_deferred 1\n", t_s)
    told = reader.take()
    assert (told.work, told.latency_s, told.served.waiting, told.served.latencies) == (40, 0.05, 1, (None,))
    assert "no histogram of ttft" in reader.notes()[0]


def test_requests_that_were_late_while_the_page_was_silent_still_count():
    server, reader = Server(), PageReader(None, None, slos=[slo_from("e2e p99 < 1s")])
    reader.read(server.page(), 0.0)
    reader.miss()
    server.latency.observe(3)
    reader.read(server.page(), 9.0)
    assert reader.take().served.latencies[0].late == 1


def test_the_tokens_of_a_silence_are_counted_but_give_no_pace():
    reader = PageReader(None, None)
    reader.read("llamacpp:tokens_predicted_total 10\n", 0.0)
    reader.miss()
    reader.read("llamacpp:tokens_predicted_total 900\n", 30.0)
    told = reader.take()
    assert (told.served.tokens, told.work) == (890, None)
