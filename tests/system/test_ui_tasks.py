"""Everyday tasks on the live page, in Chromium. Nothing old may be shown as current."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from orchestrator.leases.records import Account, LeaseKind, LeaseRecord
from orchestrator.leases.store import put_lease
from orchestrator.records import Setting, State, Sweep
from orchestrator.store.archive import own_store
from orchestrator.transport import Client
from tests.conftest import needs_root
from tests.support.browser import PHONE
from tests.support.page import at, fetch, start_ui
from tests.support.runs import repeats
from tests.support.standin import until

NEW_HOST_NAME = 0x04000000
"""CLONE_NEWUTS"""
UNTIL_TOLD = "standin job 1 1 1000000 & until test -e enough; do sleep 0.1; done; kill $!"
RECORD_ANSWERS = """window.answers = new Set();
    new MutationObserver(() => answers.add(document.querySelector('#answer .tiles div')?.innerText ?? ''))
        .observe(document.querySelector('main'), {subtree: true, childList: true, characterData: true})"""
HIDDEN_CELLS = """[...document.querySelectorAll('td')].filter(cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return [...range.getClientRects()].some(box => box.right > innerWidth) || cell.scrollWidth > cell.clientWidth;
    }).map(cell => cell.innerText)"""
BROKEN_FIGURES = """[...document.querySelectorAll('td + td')].flatMap(cell => {
        const text = cell.firstChild, range = document.createRange();
        return [...(text?.data ?? '').matchAll(/[0-9][0-9.,]*/g)].filter(figure => {
            range.setStart(text, figure.index);
            range.setEnd(text, figure.index + figure[0].length);
            return range.getClientRects().length > 1;
        }).map(figure => figure[0]);
    })"""


@pytest.fixture
def store(machine, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(machine.home))
    return own_store()


def stored(store, number, name, scale=1.0, curve=((None, 100), (900, 70), (1200, 85)), **fields):
    runs = [run for mhz, energy_j in curve for run in repeats(mhz, [scale * energy_j, 1.001 * scale * energy_j])]
    usual = {"state": State.DONE, "gpu_name": "NVIDIA H100", "created_at": 1e9 + number, "ended_at": 1e9 + number}
    sweep = Sweep(f"s{number:010x}", name, runs_done=len(runs), runs_planned=len(runs), **usual | fields)
    store.add_whole(sweep, [(run, ()) for run in runs])
    return sweep.id


def study(store, name="fleet", cards=8):
    return [
        stored(store, 100 + card, name, 1 + card / 100, gpu_uuid=f"GPU-{str(card) * 8}-1a2b3c4d", provenance=facts)
        for card in range(cards)
        for facts in [{"study": "one", "gpu_indices": [card]}]
    ]


def tick(browser, sweep_id):
    assert browser.value(f"document.querySelector('[name=sweep][value={sweep_id}]').click() ?? true") is True


def ticked(browser):
    return set(browser.value("[...document.querySelectorAll('[name=sweep]:checked')].map(box => box.value)"))


def search(browser, words):
    browser.value(f"document.querySelector('[name=q]').value = {words!r}")
    browser.follow("Search")
    return browser.texts("tbody .name")


def test_a_sweep_s_page_follows_it_and_says_so_far_until_the_answer_covers_every_run(machine, browser):
    machine.daemon("--simulate", "h100")
    words = ("--builtin", "gemm", "--name", "first", "--caps", "600,650", "--gpus", "0,1")
    own, other = (one["id"] for one in machine.json("submit", *words)["sweeps"])
    machine.cli("wait", "first")
    browser.open(at(start_ui(machine)[1], f"sweep/{own}"))
    browser.shows("#answer", "Best for")
    assert browser.count("#study a") == 2
    browser.value(RECORD_ANSWERS)

    machine.cli("delete", other, "--yes")
    browser.wait("!document.getElementById('study')")
    machine.cli("rename", own, "second")
    browser.shows("h1", "second")
    machine.cli("extend", own, "--caps", "300,350,400")
    machine.cli("wait", own)
    best_w = machine.json("best", own)["setting"]["power_limit_w"]
    assert best_w <= 400
    browser.wait(f"/Best for.*\\s+{best_w:g} W/.test(document.getElementById('answer').innerText)")
    seen = browser.value("[...answers]")
    final = {text.splitlines()[1] for text in seen if text and "so far" not in text}
    assert any("so far" in text for text in seen) and final <= {f"{best_w:g} W", "600 W"}

    machine.cli("delete", own, "--yes")
    browser.shows("main", "There is no sweep")
    assert browser.count("figure") == 0 and "Best" not in browser.text()


def test_a_tuning_that_loses_its_daemon_says_that_its_figures_are_not_final(machine, browser):
    machine.become("h100", 1)
    daemon = machine.daemon()
    tuner = machine.start("tune", "--gpus", 1, "--name", "train", "--", "sh", "-c", UNTIL_TOLD)
    (lease,) = until(lambda: machine.client().call("leases", active=1))
    browser.open(at(start_ui(machine)[1], f"lease/{lease['id']}"))
    browser.shows("#answer", "Energy saving so far")
    daemon.terminate()
    browser.shows("#answer", "before its last figures were recorded")
    browser.shows("#daemon", "no daemon")
    (machine.root / "enough").touch()
    machine.finish(tuner)


def test_savings_notice_the_daemon_and_a_job_and_a_daemon_that_hangs_is_named(machine, browser):
    url = start_ui(machine)[1]
    browser.open(at(url, "savings"))
    assert "no daemon" in browser.text("#daemon") and "No lease" in browser.text("#total")
    daemon = machine.daemon()
    browser.wait("!document.body.innerText.includes('no daemon')")
    machine.cli("exec", "--gpus", 0, "--cap", 300, "--name", "train", "--", "sleep", "0.5")
    browser.shows("#by-name", "train")

    daemon.send_signal(signal.SIGSTOP)
    browser.shows("#stale", "The daemon is not answering")
    with pytest.raises(OSError, match="503"):
        fetch(at(url, "history"))
    client = Client(machine.home / "sweepctl.sock")
    with pytest.raises(BlockingIOError):
        while True:
            client._connect(1).close()
    browser.open(url)
    assert "daemon not answering" in browser.text("#summary") and "tunnel" not in browser.text()
    daemon.send_signal(signal.SIGCONT)
    browser.shows("#summary", "daemon running")


def test_ticks_and_the_reference_last_through_searches_reloads_and_changes(machine, store, browser):
    older, newer = stored(store, 1, "older"), stored(store, 2, "newer", 1.18)
    browser.open(at(start_ui(machine)[1], "history"))
    for name, sweep_id in (("newer", newer), ("older", older)):
        assert search(browser, name) == [name]
        tick(browser, sweep_id)
    browser.follow("Compare ticked")
    browser.shows(".changes", "against older")
    browser.back()
    browser.reload()
    assert ticked(browser) == {older, newer}

    for reference, name, change in ((None, "older", "18.0%"), (newer, "newer", "-15.3%")):
        browser.follow("Compare ticked")
        if reference:
            browser.shows("form", "Changes are against")
            browser.choose("reference", reference)
        browser.follow("Change the sweeps")
        browser.follow("Compare ticked")
        browser.shows(".changes", f"against {name}")
        assert browser.texts(".changes tr:last-child td")[-2].startswith(change)
        browser.follow("Change the sweeps")


def test_a_study_s_cards_are_named_searched_and_compared_by_number(machine, store, browser):
    cards = study(store)
    stored(store, 1, "extended", ended_at=time.time())
    url = start_ui(machine)[1]
    browser.open(at(url, "compare", "&".join(f"sweep={card}" for card in reversed(cards))))
    browser.shows("#best", "GPU 7")
    assert [name.rpartition(", ")[2] for name in browser.texts("#best td:first-child")] == [
        f"GPU {card}" for card in range(8)
    ]
    browser.open(at(url, "history"))
    for words in ("GPU 5", "fleet gpu5", "GPU-55555555-1a2b3c4d", "55555555"):
        assert search(browser, words) == ["fleet"] and "GPU 5 H100" in browser.text("tbody")
    browser.open(at(url, "history", "since=24h"))
    assert browser.texts("tbody .name") == ["extended"]


def test_the_winner_s_row_is_shown_among_235_points(machine, store, browser):
    curve = [(None, 100), *((500 + 5 * step, 70 + abs(step - 220) / 10) for step in range(234))]
    browser.open(at(start_ui(machine)[1], f"sweep/{stored(store, 1, 'long', curve=curve)}"))
    browser.shows("#answer", "1600 MHz")
    assert browser.texts("tr.best td:first-child") == ["1600 MHz"]


def test_names_and_figures_can_be_read_on_a_phone(machine, store, browser):
    names = [f"llama-70b-instruct-finetune-with-a-long-name-{ending}" for ending in ("monday", "tuesday")]
    ids = [stored(store, number, name, 1234.5 * number) for number, name in enumerate(names, 1)]
    for number, name in enumerate(names):
        lease = LeaseRecord(f"l{number:010x}", name, LeaseKind.EXEC, State.DONE, "me", "node", "GPU-1", 1e9)
        lease.setting, lease.granted_at, lease.ended_at = Setting(1200), 1e9, 2e9
        lease.account = Account(1e6, 4.4e10, saved_j=4.4e9, saved_ci_j=(3.9e9, 4.9e9), final=True)
        put_lease(store.database, lease)
    url = start_ui(machine)[1]
    browser.resize(PHONE)
    for address, part in (
        (at(url, "savings"), "#by-name"),
        (at(url, "compare", "sweep={}&sweep={}".format(*ids)), "#best"),
    ):
        browser.open(address)
        for name in names:
            browser.shows(part, name)
        assert browser.value(HIDDEN_CELLS) == browser.value(BROKEN_FIGURES) == [] and not browser.overflows()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as channel:
        return channel.connect_ex(("127.0.0.1", port)) == 0


@needs_root
@pytest.mark.skipif(not (shutil.which("ssh") and os.path.exists("/usr/sbin/sshd")), reason="needs OpenSSH")
def test_through_an_ssh_tunnel_that_drops_and_returns(machine, store, browser):
    def start(*words):
        machine.started.append(subprocess.Popen(list(map(str, words)), stdin=subprocess.DEVNULL))
        return machine.started[-1]

    def tunnel():
        options = [f"-oUserKnownHostsFile={known}", "-oBatchMode=yes", "-oIdentityAgent=none", "-F/dev/null"]
        forward = f"-L127.0.0.1:{laptop_port}:127.0.0.1:{urlsplit(url).port}"
        process = start("ssh", "-N", forward, *options, "-i", key, "-p", ssh_port, "root@127.0.0.1")
        until(lambda: listens(laptop_port))
        return process

    key, known, ssh_port, laptop_port = machine.root / "key", machine.root / "known", free_port(), free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    known.write_text(f"[127.0.0.1]:{ssh_port} {key.with_suffix('.pub').read_text()}")
    Path("/run/sshd").mkdir(exist_ok=True)
    settings = [f"-oAuthorizedKeysFile={key}.pub", "-oStrictModes=no", "-oListenAddress=127.0.0.1", "-oPidFile=none"]
    start("/usr/sbin/sshd", "-De", "-f/dev/null", "-h", key, "-p", ssh_port, "-oUsePAM=yes", *settings)
    until(lambda: listens(ssh_port))
    sweep_id, url = stored(store, 1, "night"), start_ui(machine)[1]
    first = tunnel()
    browser.open(at(url.replace(f":{urlsplit(url).port}/", f":{laptop_port}/"), f"sweep/{sweep_id}"))
    browser.shows("#answer", "900 MHz")
    first.kill()
    browser.shows("#stale", "The tunnel is down")
    machine.cli("rename", sweep_id, "morning")
    tunnel()
    browser.shows("h1", "morning")
    assert browser.value("document.getElementById('stale').hidden")


@needs_root
def test_another_node_s_sweep_on_one_postgres_is_followed_and_named(machine, postgres_server, browser):
    if subprocess.run(["unshare", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("needs a namespace for the other node's name")

    def become_the_other_node():
        assert ctypes.CDLL(None).unshare(NEW_HOST_NAME) == 0
        socket.sethostname("gpu02")

    machine.env["SWEEPCTL_DATABASE_URL"] = postgres_server.new_database()
    machine.daemon()
    machine.reach("done", machine.submit(machine.spec(name="here", gpus=[0])))
    browser.open(at(start_ui(machine)[1], "history"))
    there = {"env": {"SWEEPCTL_HOME": str(machine.root / "node2")}, "preexec_fn": become_the_other_node}
    gated = ["sh", "-c", "until test -e go; do sleep 0.05; done; standin job 1 1 150"]
    run = machine.start("run", machine.spec(gated, name="there", gpus=[1], sweep={"power_limit_w": [300]}), **there)
    browser.shows("tbody", "gpu02: GPU 1")
    browser.follow("there")
    assert "running" in browser.text("h1")
    (machine.root / "go").touch()
    machine.finish(run)
    browser.shows("h1", "done")
    browser.shows("#answer", "Best for")
