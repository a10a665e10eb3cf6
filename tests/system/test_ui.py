"""`sweepctl ui` as a process, on the stand-in, and in Chromium."""

import resource
import signal
import socket

import psutil

from orchestrator.meter import monitor
from tests.conftest import needs_root
from tests.support.browser import PHONE
from tests.support.node import FIRST, OPEN_TO_USERS, WE_MAY_HOLD, as_user
from tests.support.page import fetch, start_ui
from tests.support.standin import HANG, until

NAME = "</script><img src=x onerror=alert(1)>'\"&amp;"
STEPWISE = "until rm ticket 2>/dev/null || test -e go; do sleep 0.05; done; standin job 0 1 150"
UNTIL_TOLD = "standin job 1 1 1000000 & until test -e enough; do sleep 0.1; done; kill $!"
CLOCKS_DRAWN = """new Set([...document.querySelectorAll('figure[id$=energy-vs-graphics_mhz] .tips title')]
    .map(tip => tip.textContent.split(':')[0]).filter(label => label.endsWith(' MHz'))).size"""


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
    browser.shows(f"#panel-{gated}", "3 of 4 runs")
    browser.wait(f"{CLOCKS_DRAWN} == 2")
    browser.shows("#queue", "later")
    browser.shows(".gpu:first-child", NAME)
    for text in ("train", "Held at 650 W", "limit 650 W"):
        browser.shows(".gpu:last-child", text)
    browser.wait("document.querySelector('figure[id^=chart-l][id$=power] svg') != null")
    browser.resize(PHONE)
    assert not browser.overflows()

    (machine.root / "enough").touch()
    machine.finish(tuner)
    machine.reach("running", gated)
    (machine.root / "go").touch()
    machine.reach("done", later)
    browser.shows("#running", "Nothing is running")
    assert browser.value("window.sameDocument")

    browser.follow(NAME)
    browser.wait(f"{CLOCKS_DRAWN} == 3")
    assert browser.text("h1").startswith(NAME) and not browser.overflows()
    browser.follow("Compare with…")
    assert not browser.overflows()
    browser.value(f"document.querySelector('[value={later}]').click()")
    browser.follow("Compare ticked")
    browser.shows("#best", "later")
    assert browser.count("figure") >= 2 and NAME in browser.text() and not browser.overflows()
    assert browser.count("img") == 0
    browser.open(url.replace("/?", f"/sweep/{gated}/report?"))
    assert browser.count("figure") >= 4 and browser.text("h1") == NAME

    browser.open(url)
    daemon.terminate()
    browser.shows("#daemon", "no daemon")
    assert NAME in browser.text("#ended") and "train" in browser.text("#ended")
    assert browser.complaints == []
    assert all(request.startswith((url.partition("?")[0], "data:")) for request in browser.requests)
    ui.send_signal(signal.SIGINT)
    machine.finish(ui)
    browser.shows("#stale", "Not updated since")


def test_it_sets_nothing_and_outlasts_a_gpu_that_hangs_under_a_login_node_s_limit_on_addresses(machine):
    machine.cli("run", "--simulate", "h100", "--builtin", "gemm", "--caps", "300,500")
    ui, url = start_ui(machine, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4_000_000 * 1024,) * 2))
    until(lambda: "limit 650 W" in (page := fetch(url)) and "Energy saving" in page and "<figure" in page)
    listening = [one.laddr.ip for one in psutil.Process(ui.pid).net_connections() if one.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"]

    machine.fault("*", HANG, gpu=0)
    machine.set(1, limit_mw=420_000)
    until(lambda: "limit 420 W" in fetch(url))
    assert machine.calls(0) == machine.calls(1) == []
    ui.kill()
    until(lambda: not machine.processes(), what="the end of the child that reads the GPUs")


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
