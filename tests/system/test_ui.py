"""`sweepctl ui` as a process, on the stand-in, and in Chromium."""

import json
import resource
import shutil
import signal
import socket
import urllib.request

import psutil
import pytest

from orchestrator import boot
from orchestrator.meter import monitor
from tests.conftest import needs_root
from tests.support.browser import PHONE, Browser, NoSandboxError
from tests.support.node import FIRST, OPEN_TO_USERS, WE_MAY_HOLD, as_user
from tests.support.standin import HANG, until

NAME = "</script><img src=x onerror=alert(1)>'\"&amp;"
STEPWISE = "until rm ticket 2>/dev/null || test -e go; do sleep 0.05; done; standin job 0 1 150"
UNTIL_TOLD = "standin job 1 1 1000000 & until test -e enough; do sleep 0.1; done; kill $!"
CLOCKS_DRAWN = """new Set([...document.querySelectorAll('figure[id$=energy-vs-graphics_mhz] .mark-symbol path')]
    .map(mark => mark.__data__.datum.label).filter(label => label?.endsWith(' MHz'))).size"""
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    try:
        browser = Browser(tmp_path)
    except NoSandboxError:
        pytest.skip("Chromium has no sandbox for this user")
    yield browser
    browser.close()


def start_ui(machine, **options):
    process = machine.start("ui", "--port", 0, "--json", **options)
    return process, json.loads(process.stdout.readline())["url"]


def fetch(url):
    with DIRECT.open(url, timeout=60) as response:
        return response.read().decode()


def shows(browser, selector, text):
    browser.wait(f"document.querySelector({json.dumps(selector)}).innerText.includes({json.dumps(text)})")


def test_a_night_is_watched_in_a_browser_until_the_daemon_and_the_page_stop(machine, browser):
    for gpu in (0, 1):
        machine.become("h100", gpu)
        machine.set(gpu, voltage_pct=100, compute_pct=20)
    machine.configure(WE_MAY_HOLD)
    daemon = machine.daemon()
    ui, url = start_ui(machine)
    browser.open(url)
    assert "No sweeps yet" in browser.text()
    browser.value("window.sameDocument = true")

    machine.client().call("holds", body={"holds": [{"gpu": 1, "setting": {"power_limit_w": 650}}]})
    clocks = {"graphics_mhz": [900, 1200, 1500]}
    gated = machine.submit(machine.spec(["sh", "-c", STEPWISE], name=NAME, gpus=[0], sweep=clocks))
    later = machine.submit(machine.spec(name="later", gpus=[0], sweep={"graphics_mhz": [900, 1200]}))
    tuner = machine.start("tune", "--gpus", 1, "--name", "train", "--", "sh", "-c", UNTIL_TOLD)
    for done in (1, 2, 3):
        (machine.root / "ticket").touch()
        until(lambda done=done: machine.status(gated)["runs_done"] == done)
    shows(browser, f"#panel-{gated}", "3 of 4 runs")
    browser.wait(f"{CLOCKS_DRAWN} == 2")
    shows(browser, "#queue", "later")
    shows(browser, ".gpu:first-child", NAME)
    for text in ("train", "Held at 650 W", "limit 650 W"):
        shows(browser, ".gpu:last-child", text)
    browser.wait("document.querySelector('figure[id^=chart-l][id$=power] svg.marks') != null")
    browser.resize(PHONE)
    assert not browser.overflows()

    (machine.root / "enough").touch()
    machine.finish(tuner)
    machine.reach("running", gated)
    (machine.root / "go").touch()
    machine.reach("done", later)
    shows(browser, "#running", "Nothing is running")
    assert browser.value("window.sameDocument")

    browser.follow(NAME)
    assert browser.value(CLOCKS_DRAWN) == 3 and browser.text("h1").startswith(NAME) and not browser.overflows()
    browser.follow("Compare with…")
    assert not browser.overflows()
    browser.value(f"document.querySelector('[value={later}]').click()")
    browser.follow("Compare ticked")
    assert browser.count("figure") >= 2 and NAME in browser.text() and not browser.overflows()
    assert browser.count("img") == 0
    browser.open(url.replace("/?", f"/sweep/{gated}/report?"))
    assert browser.count("figure") >= 4 and browser.text("h1") == NAME

    browser.open(url)
    daemon.terminate()
    shows(browser, "#summary", "no daemon")
    assert NAME in browser.text("#ended") and "train" in browser.text("#ended")
    # Vega's advice on a chart's spec is no fault of the page.
    assert browser.complaints == []
    assert all(request.startswith((url.partition("?")[0], "data:")) for request in browser.requests)
    ui.send_signal(signal.SIGINT)
    machine.finish(ui)
    shows(browser, "#stale", "Not updated since")


def test_it_needs_no_chart_library_sets_nothing_and_outlasts_a_gpu_that_hangs(machine):
    machine.cli("run", "--simulate", "h100", "--builtin", "gemm", "--caps", "300,500")
    (machine.root / "lacking").mkdir()
    (machine.root / "lacking/sitecustomize.py").write_text(
        "import sys\nsys.modules.update(altair=None, vl_convert=None)"
    )
    lacking = {"PYTHONPATH": f"{machine.root}/lacking:{boot.ROOT}"}
    assert {run["power_limit_w"] for run in machine.json("export", "gemm", env=lacking)} == {None, 300, 500}
    machine.cli("report", "gemm", "-o", "report.html", env=lacking)
    assert "pip install vl-convert-python" in (machine.root / "report.html").read_text()
    ui, url = start_ui(machine, env=lacking)
    until(lambda: "limit 650 W" in (page := fetch(url)) and "Energy saving" in page)
    assert "this Python lacks altair and vl-convert-python" in fetch(url)
    listening = [one.laddr.ip for one in psutil.Process(ui.pid).net_connections() if one.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"]

    machine.fault("*", HANG, gpu=0)
    machine.set(1, limit_mw=420_000)
    until(lambda: "limit 420 W" in fetch(url))
    assert machine.calls(0) == machine.calls(1) == []
    ui.kill()
    until(lambda: not machine.processes(), what="the end of the child that reads the GPUs")


def test_under_a_limit_on_addresses_it_says_why_it_has_no_charts_and_still_gives_the_report(machine):
    machine.cli("run", "--simulate", "h100", "--builtin", "gemm", "--caps", "300,500")
    _, url = start_ui(machine, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30)))
    until(lambda: "Energy saving" in fetch(url))
    for page in (fetch(url), fetch(url.replace("/?", "/sweep/gemm/report?"))):
        assert "ulimit -v" in page and "Energy saving" in page and "<figure" not in page


@needs_root
def test_another_user_sees_a_failure_but_not_the_job_s_output(machine):
    machine.configure(OPEN_TO_USERS)
    machine.daemon()
    failed = machine.submit(machine.spec(["sh", "-c", "echo pass$((1 + 1))word; exit 3"], gpus=[0]))
    machine.reach("failed", failed)
    pages = []
    for options in ({}, as_user(machine, FIRST)):
        pages.append(fetch(start_ui(machine, **options)[1].replace("/?", f"/sweep/{failed}?")))
    assert ["status 3" in page for page in pages] == [True, True]
    assert ["pass2word" in page for page in pages] == [True, False]


def test_the_monitor_drops_stale_readings_and_lets_go_of_the_driver_when_nobody_looks(machine, monkeypatch):
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    watching = monitor.Monitor()
    until(lambda: [gpu.reading is not None for gpu in watching.look().gpus] == [True, True])
    machine.fault("*", HANG, gpu=0)
    monkeypatch.setattr(monitor, "STALE_S", 2.0)
    until(
        lambda: (
            [(gpu.problem, gpu.reading is None) for gpu in watching.look().gpus]
            == [(monitor.SILENT, True), (None, False)]
        )
    )
    monkeypatch.setattr(monitor, "HISTORY_S", 0.1)
    until(lambda: not machine.processes(monitor.__name__), what="the child's end")


def test_a_port_that_is_taken_is_refused(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in machine.cli("ui", "--port", taken.getsockname()[1], status=2).stderr
