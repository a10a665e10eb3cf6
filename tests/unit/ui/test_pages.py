"""The live page's server, in this process, on results that it finds in a home."""

import asyncio
import html
import re
import time
from types import SimpleNamespace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from orchestrator.gpu.device import GpuProcess
from orchestrator.gpu.device import GpuState as Readings
from orchestrator.hardware import GpuInfo
from orchestrator.leases.leasing import record_lease
from orchestrator.leases.records import SAVING_NOTE, Account, LeaseKind, LeaseRecord
from orchestrator.meter.monitor import Reading, Seen, Watched
from orchestrator.records import Setting, State, Sweep
from orchestrator.store.archive import own_store
from orchestrator.ui import pages, server
from orchestrator.ui.rendering import trace_lines, with_code
from tests.support.runs import CURVE

TOKEN = "secret-token"
HOSTILE = "<img src=x onerror=alert(1)>'\"{{ 7 * 7 }}</script>"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPCTL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pages, "FIRST_TIMEOUT_S", 60)
    return tmp_path / "home"


@pytest.fixture
def seen():
    return Seen([], [])


@pytest.fixture
def ask(seen):
    async def start():
        client = TestClient(TestServer(server.application(TOKEN, SimpleNamespace(look=lambda: seen))))
        await client.start_server()
        return client

    async def request(path, status=200, method="GET", headers=None, **query):
        params = {name: value for name, value in ({"token": TOKEN} | query).items() if value is not None}
        response = await client.request(method, path, params=params, headers=headers)
        text = await response.text()
        assert response.status == status, text
        return text

    with asyncio.Runner() as runner:
        client = runner.run(start())
        yield lambda *arguments, **options: runner.run(request(*arguments, **options))
        runner.run(client.close())


def words(page):
    body = page.partition("<main")[2].partition(">")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def names(page):
    return [html.unescape(name) for name in re.findall(r'<a class="name"[^>]*>(.*?)</a>', page)]


def sweep(number, name="clocks", **fields):
    usual = {"state": State.DONE, "owner": "me", "gpu_name": "NVIDIA H100", "created_at": 1e9 + number}
    return Sweep(f"s{number:010x}", name, **usual | fields)


def measured(number, name="clocks", **fields):
    made = sweep(number, name, runs_done=len(CURVE), runs_planned=len(CURVE), **fields)
    own_store().add_whole(made, [(run, ()) for run in CURVE])
    return made.id


def lease(number, name="job", kind=LeaseKind.EXEC, origin="measured", **account):
    began = time.time() - 4000
    record = LeaseRecord(f"l{number:010x}", name, kind, State.DONE, "me", "node", "GPU-1", began, origin=origin)
    record.setting, record.granted_at, record.ended_at = Setting(1200), began, began + 3600
    record.account = Account(time_s=3600, final=True, **account)
    record_lease(record)
    return record.id


def test_every_address_needs_the_token_and_a_refusal_does_not_give_it_away(ask):
    paths = {route.resource.canonical.format(id="s1") for route in server.application(TOKEN, None).router.routes()}
    assert {"/", "/page.js", "/sweep/s1/report"} < paths
    for path in (*paths, "/unknown"):
        for token in (None, "", TOKEN[:-1], "é"):
            assert TOKEN not in ask(path, 403, token=token)


def test_only_loopback_names_are_answered_at_whatever_port_a_tunnel_has(ask):
    for host in ("localhost", "localhost:9000", "127.0.0.1:1", "[::1]:8642"):
        ask("/savings", headers={"Host": host})
    for host in (
        "site.example",
        "localhost.site.example",
        "127.0.0.1.site.example:8642",
        "localhost:1@site.example",
        "",
    ):
        assert TOKEN not in ask("/savings", 403, headers={"Host": host})


def test_it_only_reads(ask, home):
    for method in ("POST", "PUT", "DELETE"):
        assert "only reads" in ask("/", 405, method)
    assert "No sweeps to show" in words(ask("/")) and "no daemon" in words(ask("/"))
    assert "without the daemon." in ask("/history") and "No lease is on record" in ask("/savings")
    assert not home.exists()


@pytest.mark.parametrize(
    ("path", "query", "status", "cause"),
    [
        ("/sweep/s123", {}, 404, "There is no sweep"),
        ("/lease/l123", {}, 404, "There is no lease"),
        ("/history", {"state": "dun"}, 400, "Did you mean 'done'"),
        ("/history", {"kind": "sweeps"}, 400, "Did you mean 'sweep'"),
        ("/history", {"since": "soon"}, 400, "is no time"),
        ("/history", {"page": "inf"}, 400, "is no number"),
        ("/savings", {"price": "-1"}, 400, "give a number"),
        ("/compare", {"sweep": "s123"}, 400, "Tick from 2"),
    ],
)
def test_a_bad_address_is_told_why(ask, path, query, status, cause):
    assert cause in words(ask(path, status, **query))


def test_a_sweep_s_answer_stands_with_its_intervals_and_its_origin(ask):
    made = measured(1, origin="simulated")
    for page in (ask("/"), ask(f"/sweep/{made}")):
        assert "900 MHz from 3 runs Energy saving 30.0% 95% interval 27.9 to 32.0%" in words(page)
        assert "simulated" in words(page) and "<figure" in page
    assert "Best so far" in words(ask(f"/sweep/{measured(2, state=State.CANCELLED)}"))


def test_users_text_stays_text_on_every_page(ask):
    fields = {"owner": HOSTILE, "host": HOSTILE, "gpu_name": HOSTILE, "reason": f"`{HOSTILE}`"}
    ids = [measured(number, HOSTILE, provenance={"tags": [HOSTILE]}, **fields) for number in (1, 2)]
    lent = lease(1, HOSTILE, energy_j=1, saved_j=1, basis=HOSTILE, summary={"energy_saving_pct": HOSTILE})
    shown = [ask(path) for path in ("/", f"/sweep/{ids[0]}", f"/lease/{lent}", "/savings")]
    shown += [
        ask("/history", q=HOSTILE, sweep=HOSTILE),
        ask("/compare", sweep=ids),
        ask("/history", 400, state=HOSTILE[:20]),
    ]
    for page in shown:
        assert "<img" not in page and "&lt;img" in page and page.count("</script>") == 1
    assert with_code("Run `a <b>` & see") == "Run <code>a &lt;b&gt;</code> &amp; see"


def test_a_thousand_sweeps_are_paged_and_searched_and_ticks_are_kept(ask):
    tagged = {
        "provenance": {"tags": ["paper"]},
        "gpu_name": "Tesla V100",
        "gpu_uuid": "GPU-abc123",
        "state": State.FAILED,
    }
    many = [sweep(number, f"job-{number}", **(tagged if number % 100 == 7 else {})) for number in range(1000)]
    own_store().add_sweeps(many)
    lease(1, "job-tuned", LeaseKind.TUNE)
    assert len(names(ask("/"))) <= 9
    assert names(ask("/history")) == ["job-tuned", *(f"job-{number}" for number in range(999, 950, -1))]
    assert names(ask("/history", page=99)) == ["job-0"]
    every_hundredth = [f"job-{number}" for number in range(907, 0, -100)]
    for query in ({"q": "PAPER"}, {"q": "v100 job"}, {"q": "gpu-abc"}, {"state": "failed"}):
        assert names(ask("/history", **query)) == every_hundredth
    assert names(ask("/history", kind="tuning")) == names(ask("/history", since="7d")) == ["job-tuned"]
    assert f'value="{many[3].id}" checked' in ask("/history", q="paper", sweep=many[3].id)


def test_what_has_just_ended_is_shown_however_long_the_queue_behind_it(ask):
    queued = [sweep(number, "queued", state=State.QUEUED) for number in range(1, 300)]
    own_store().add_sweeps([sweep(0, "first", state=State.FAILED, ended_at=2e9), *queued])
    page = ask("/")
    assert names(page) == ["queued"] * 20 + ["first"] and "279 more" in page


def test_an_older_study_of_a_name_leads_to_its_own_report(ask):
    older = [measured(card, gpu_uuid=f"GPU-{card}", provenance={"study": "one"}) for card in range(3)]
    newer = measured(9, gpu_uuid="GPU-0", provenance={"study": "two"})
    assert "Report of all 3 cards" in ask(f"/sweep/{older[1]}") and "Report of all" not in ask(f"/sweep/{newer}")
    assert "3 × NVIDIA H100 · 36 runs" in ask(f"/sweep/{older[1]}/study")
    assert "NVIDIA H100 · 12 runs" in ask(f"/sweep/{older[1]}/report")


def test_savings_keep_estimates_apart_and_leave_simulations_out(ask):
    lease(1, energy_j=7.2e6, saved_j=3.6e6, saved_ci_j=(1.8e6, 5.4e6))
    lease(2, energy_j=3.6e6)
    lease(3, origin="simulated", energy_j=9e9, saved_j=9e9)
    for text in (words(ask("/")), words(ask("/savings"))):
        assert "Saved, estimated 1 kWh 0.5 to 1.5 kWh Used, measured 3 kWh by 2 leases" in text
        assert "No saving is claimed for 1" in text
    assert "Worth, estimated 0.25 of the saving CO₂ avoided, estimated 0.3 kg" in words(
        ask("/savings", price="0.25", co2=300)
    )


def test_a_reading_that_is_missing_is_not_shown_as_zero_nor_a_gpu_as_free(ask, seen):
    def watched(index, clients, *readings):
        return Watched(
            GpuInfo(index, f"GPU-{index}", "Tesla P100", "1"), Reading(Readings(0, *readings), None, clients)
        )

    seen.gpus.extend([watched(0, None, *[None] * 6), watched(1, [], 30.0, 405, 715, 41, 0, 0x20)])
    seen.gpus.append(watched(2, [GpuProcess(2**22 + 1)], *[None] * 6))
    text = words(ask("/"))
    assert "GPU 0 P100 – W last 1 min clock – memory – busy – temp. –" in text
    assert "GPU 1 P100 free 30 W last 1 min clock 405 MHz memory 715 MHz busy 0% temp. 41 °C slowed by heat" in text
    assert "GPU 2 P100 in use" in text


def test_the_line_of_power_breaks_where_nothing_was_read():
    assert trace_lines([(54, 100), (48, 200), (6, 50), (0, 0)], 200) == [[(10, 50), (20, 0)], [(90, 75), (100, 100)]]


def test_a_chart_that_fails_leaves_the_answer(ask, monkeypatch):
    monkeypatch.setattr("orchestrator.report.gallery.Gallery.draw", lambda *_: 1 / 0)
    text = words(ask(f"/sweep/{measured(1)}"))
    assert "The charts failed (ZeroDivisionError)" in text and "Energy saving 30.0%" in text


def test_a_lease_s_page_gives_the_reason_for_claiming_no_saving(ask):
    drew = "The job drew 90 W on a GPU, where clocks saw 400 W at this setting."
    assert drew in words(ask(f"/lease/{lease(1, energy_j=1, basis='s1', summary={SAVING_NOTE: drew})}"))
    assert "no sweep or tuning backs" in words(ask(f"/lease/{lease(2, energy_j=1)}"))


def test_a_page_has_one_unit_of_energy(ask):
    small = lease(1, energy_j=3.6e4, saved_j=360, saved_ci_j=(36, 3600))
    assert set(re.findall(r"\bk?Wh\b", words(ask("/savings")).partition("Show")[2])) == {"Wh"}
    assert "Used, measured 10 Wh Saved, estimated 0.1 Wh 0.01 to 1 Wh" in words(ask(f"/lease/{small}"))
    lease(2, energy_j=3.6e7)
    for path in ("/", "/history", "/savings"):
        assert set(re.findall(r"\b(?:k?Wh|k?J)\b", words(ask(path)))) == {"kWh"}


def test_page_and_report_tell_the_time_in_the_node_s_zone(ask, monkeypatch):
    made = measured(1, created_at=time.time())
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "XYZ-5:45")
        time.tzset()
        page, report = ask(f"/sweep/{made}"), ask(f"/sweep/{made}/report")
    time.tzset()
    assert f"{re.search('made ([0-9:]+)', page)[1]} XYZ" in report


def test_a_comparison_goes_on_without_a_sweep_that_is_deleted(ask):
    ids = [measured(number) for number in (1, 2, 3)]
    own_store().delete(ids[0])
    page = ask("/compare", sweep=ids)
    assert f"{ids[0]} no longer exists" in words(page) and 'id="best"' in page
    assert f"There is no sweep '{ids[0]}'" in words(ask("/compare", 404, sweep=ids[:2]))
