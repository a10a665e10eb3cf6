"""What charts show, read from their data and from the SVG that Matplotlib draws."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from orchestrator.errors import InputError, SweepctlWarning
from orchestrator.records import Sample
from orchestrator.report import tables
from orchestrator.report.charts import Style, together
from orchestrator.report.layout import Lettering, keys_of
from orchestrator.report.plotting import catalogue_of, font_families, size_pt
from orchestrator.report.subject import View, subjects_of
from tests.support.runs import CURVE, repeats, results_of

ENERGY = "energy-vs-graphics_mhz"
SHAPE = {None: 100, 900: 92, 1200: 88, 1500: 97}


def sized(scale=1.0, sizes=(1, 10, 100), **fields):
    runs = [
        run
        for n in sizes
        for mhz, energy_j in SHAPE.items()
        for run in repeats(mhz, [scale * n * energy_j * share for share in (0.99, 1, 1.01)], n, params={"n": n})
    ]
    return results_of(runs, **fields)


def capped(best_w, caps=(150, 200, 250, 300), **fields):
    runs = repeats(None, [100, 101])
    for cap_w in caps:
        for mhz, energy_j in ((900, 80), (1200, 90)):
            runs += repeats(mhz, [energy_j + min(9, (cap_w - best_w) ** 2 / 50)] * 2, knobs={"power_limit_w": cap_w})
    return results_of(runs, **fields)


def chart(name, *opened, where=(), labels=(), goal=None, **view):
    answers = [results.recommend(**goal or {}) for results in opened]
    return catalogue_of(subjects_of(opened, answers, where, labels), View(**view)).named(name)


def panels(drawn):
    return drawn.drawn.panels


def dots(panel):
    return [dot for series in panel.series for dot in series.dots]


def on_lines(panel):
    return [dot.y for series in panel.series for dot in series.dots if dot.joined and not dot.baseline]


def watts(panel):
    return [power_w for trace in panel.traces for power_w in trace.power_w]


def levels(panel):
    return {rule.label: rule.value for rule in panel.rules}


def legend(drawn):
    return [key.text for key in keys_of(panels(drawn))]


def words(drawn):
    svg = ElementTree.fromstring(drawn.image("svg"))
    return " ".join(part for text in svg.iterfind(".//{*}text") for part in text.itertext())


def test_sizes_get_a_panel_each_so_that_the_dip_fills_it():
    drawn = chart(ENERGY, sized())
    assert [panel.title for panel in panels(drawn)] == ["n=1", "n=10", "n=100"]
    for panel, n in zip(panels(drawn), (1, 10, 100), strict=True):
        assert 85 * n < panel.y.low < 88 * n and panel.y.high == pytest.approx(100 * n)
    assert "Each panel has its own scale." in drawn.notes[-1]
    assert len(panels(chart(ENERGY, sized(), panels=["none"]))) == 1


def test_normalised_each_point_is_a_share_of_its_own_baseline_with_both_their_errors():
    (panel,) = panels(chart(ENERGY, sized(), normalise=True))
    assert on_lines(panel) == pytest.approx([92, 88, 97] * 3)
    assert levels(panel) == {"baseline": 100}
    first = dots(panel)[0]
    assert (first.high - first.low) / 2 == pytest.approx(92 * 2.776 * 0.01 * (2 / 3) ** 0.5, rel=0.02)


def test_two_cards_share_each_workload_s_panel_and_keep_their_own_baselines():
    drawn = chart(ENERGY, sized(gpu_name="P100"), sized(0.7, gpu_name="V100"), where=[("n", "1,100")])
    assert legend(drawn) == ["P100", "V100", "baseline", "best"]
    assert [[rule.value for rule in panel.rules] for panel in panels(drawn)] == [
        pytest.approx([100, 70]),
        pytest.approx([10_000, 7000]),
    ]
    assert "At n=10." in chart(ENERGY, sized(), sized(), where=[("n", "10")]).notes[-1]


def test_cards_are_compared_at_the_same_caps_which_are_named():
    drawn = chart(ENERGY, capped(150), capped(300), labels=["a", "b"])
    assert legend(drawn)[:6] == [f"{card}, {cap_w} W" for card in "ab" for cap_w in (150, 200, 300)]
    assert "6 of 8 lines are drawn" in drawn.notes[-1]
    apart = chart(ENERGY, capped(150, [150]), capped(300, [300]), labels=["a", "b"])
    assert legend(apart)[:2] == ["a, 150 W", "b, 300 W"]


def test_lines_of_a_sweep_that_sets_nothing_keep_their_colours():
    shapes = [{"n": n, "precision": precision} for n in (1, 10) for precision in ("fp16", "fp32")]
    results = results_of([run for params in shapes for run in repeats(None, [100, 101], params=params)])
    drawn = chart("energy-vs-precision", results)
    assert [text for text in legend(drawn) if "baseline" in text] == ["baseline, n=1", "baseline, n=10"]
    assert [series.has_diamonds for series in panels(drawn)[0].series] == [False, False]


def test_every_line_is_in_the_legend_and_those_left_out_are_counted():
    drawn = chart(ENERGY, capped(121, range(100, 140)))
    assert len(panels(drawn)[0].series) == 12
    assert sum(text.endswith(" W") for text in legend(drawn)) == 12 and "121 W" in legend(drawn)
    assert "12 of 40 lines are drawn" in words(drawn) and "…" not in words(drawn)
    assert "The first 12 of 20 panels" in chart(ENERGY, sized(sizes=range(1, 21))).notes[-1]
    assert "Nothing to draw here for b." in chart("energy-vs-n", sized(), capped(150), labels=["a", "b"]).notes[-1]


def test_limits_are_drawn_on_their_quantities_and_points_that_break_them_are_hollow():
    goal = {"max_slowdown": "25%", "max_power": "90W", "require": ["p99 < 15"]}
    drawn = {name: chart(f"{name}-vs-graphics_mhz", results_of(CURVE), goal=goal) for name in ("time", "power", "p99")}
    assert levels(panels(drawn["time"])[0])["limit: 25% slower"] == pytest.approx(1.25 * 1.001)
    assert levels(panels(drawn["power"])[0])["limit: at most 90 W"] == 90
    assert levels(panels(drawn["p99"])[0])["limit: p99 < 15"] == 15
    assert levels(panels(chart("pareto", results_of(CURVE), goal=goal))[0]) == {"limit: 25% slower": 25}
    assert {dot.x for dot in dots(panels(drawn["time"])[0]) if dot.breaks_limit} == {600, 900}
    assert "breaks a limit" in legend(drawn["time"])


def counted(work, per_unit_j):
    runs = [
        run
        for mhz, share in ((None, 1), (900, 0.8), (1200, 0.9))
        for run in repeats(mhz, [100], metrics={"units_per_s": 50, "energy_per_unit_j": per_unit_j * share})
    ]
    return results_of(runs, spec={"workload": {"work": work}})


def test_work_per_joule_is_in_the_job_s_own_unit_or_in_gflop():
    drawn = chart("work-per-joule-vs-graphics_mhz", counted("tokens", 2))
    assert on_lines(panels(drawn)[0]) == pytest.approx([1 / 1.6, 1 / 1.8])
    assert "Work per joule (tokens/J)" in words(drawn)
    runs = [*repeats(900, [50], 2, metrics={"gflops": 500}), *repeats(1200, [100], 1, metrics={"gflops": 1000})]
    drawn = chart("work-per-joule-vs-graphics_mhz", results_of([*repeats(None, [120]), *runs]))
    assert on_lines(panels(drawn)[0]) == [20, 10] and "(GFLOP/J)" in words(drawn)


def test_joules_for_different_units_of_work_never_share_an_axis():
    drawn = chart(ENERGY, counted("tokens", 2), counted("images", 3))
    assert "Energy (% of baseline)" in words(drawn) and "units of work differ" in drawn.notes[-1]


def test_each_point_has_its_variation():
    (panel,) = panels(chart("run-variation-vs-graphics_mhz", results_of(CURVE)))
    assert on_lines(panel) == pytest.approx([100 / 70.5, 100 / 70, 100 / 85])


def traced(steps=range(-100, 5100)):
    """Run number n draws 100 + 10 n W from 0 to 100 s, after a ramp of 0.2 s, with one spike."""

    def samples(run_id):
        for step in steps:
            share = min(max(step / 10, 0), 1) if step < 5000 else 0
            yield Sample(0, step * 20_000, 1000 * (900 if step == 2501 else round(30 + share * (70 + 10 * run_id))))

    results = results_of(CURVE)
    results.source = SimpleNamespace(samples=samples)
    return results


def test_traces_share_a_scale_and_keep_their_peaks_and_their_ramps():
    alone = [panels(chart(f"trace-run-{run}", traced(), run_ids=[2, 7]))[0] for run in (2, 7)]
    assert alone[0].y == alone[1].y
    overlaid = chart("traces", traced(), run_ids=[2, 7])
    assert legend(overlaid) == ["baseline, run 2", "900 MHz, run 7"]
    powers_w = watts(panels(overlaid)[0])
    assert len(powers_w) <= 3000 and powers_w.count(900) == 2
    up, _ = panels(chart("ramps", traced(), run_ids=[7]))
    assert set(range(30, 171, 14)) == set(watts(up))
    with pytest.raises(InputError, match="no run 99"):
        chart("traces", traced(), run_ids=[99])
    with pytest.raises(InputError, match="no power samples"):
        chart("traces", results_of(CURVE), run_ids=[1])


@pytest.mark.parametrize(
    ("steps", "ramp", "note"),
    [(range(-100, 400), "ramp-up", "ends under load"), (range(4600, 5100), "ramp-down", "begins under load")],
)
def test_a_ramp_that_the_trace_does_not_hold_is_not_drawn(steps, ramp, note):
    drawn = chart("ramps", traced(steps), run_ids=[7])
    (panel,) = panels(drawn)
    assert {30, 170} <= set(watts(panel))
    assert ramp.capitalize() in words(drawn) and drawn.notes[-1].endswith(f"The trace {note} in run 7.")
    assert set(legend(chart("trace-run-7", traced(steps), run_ids=[7]))) == {ramp, "stable", "measured"}


def test_the_energy_of_a_token_is_drawn_and_listed_with_its_unit():
    runs = [run for mhz in (None, 900, 1200) for run in repeats(mhz, [1, 1])]
    for run in runs:
        run.metrics["energy_per_token_j"] = 0.2
    results = results_of(runs)
    assert "Energy per token (J/token)" in words(chart("energy_per_token_j-vs-graphics_mhz", results))
    table = tables.points(results.sweep, results.summaries)
    assert [row[table.columns.index("J/token")] for row in table.rows] == pytest.approx([0.2] * 3)


@pytest.mark.parametrize(
    ("size", "wanted_pt", "split"), [("3.5x2.5in", (252, 180), "none"), ("18x6cm", (510, 170), "n")]
)
def test_a_figure_has_exactly_the_size_asked_for(size, wanted_pt, split):
    svg = ElementTree.fromstring(chart(ENERGY, sized(), panels=[split], style=Style(size_pt(size))).image("svg"))
    sides_pt = [float(svg.get(side).removesuffix("pt")) for side in ("width", "height")]
    assert sides_pt == pytest.approx(wanted_pt, abs=0.5)


def test_two_charts_make_one_figure_with_one_legend():
    style = Style(size_pt("7x2.4in"))
    both = together([chart(f"{name}-vs-graphics_mhz", results_of(CURVE), style=style) for name in ("time", "power")])
    assert [panel.y_title for panel in panels(both)] == ["Time (s/execution)", "Power (W)"]
    said = words(both)
    assert "Time and power against graphics clock" in said and "Power (W)" in said and said.count(" best") == 1


def test_a_word_is_broken_only_if_it_is_wider_than_its_room():
    lettering = Lettering(("DejaVu Sans",), 8)
    for width_pt in range(30, 120):
        assert " ".join(lettering.wrapped("Energy of the run", width_pt + 0.1)) == "Energy of the run"
    lines = lettering.wrapped("x" * 200, 100)
    assert "".join(lines) == "x" * 200 and max(map(lettering.width_pt, lines)) < 105


def test_in_a_comparison_a_colour_is_one_sweep_in_every_chart():
    opened = [capped(150, gpu_name="P100"), capped(300, gpu_name="V100")]
    subjects = subjects_of(opened, [results.recommend() for results in opened], (), ["x", "y"])
    colours = {
        (series.name[0], series.look.colour)
        for drawn in catalogue_of(subjects, View()).usual()
        for panel in panels(drawn)
        for series in panel.series
        if series.name[:1] in ("x", "y")
    }
    assert len(colours) == len(dict(colours)) == len(set(dict(colours).values())) == 2


def test_without_title_and_notes_a_simulated_figure_still_says_so_and_labels_stay_text():
    label = "</text>$x^2$ '\"\\ & a"
    style = Style(title="", notes=False, x_label=label, y_label="Joules")
    said = words(chart(ENERGY, capped(1, [1], origin="simulated"), capped(1, [1]), labels=[label, "b"], style=style))
    assert said.count(label) == 3 and "Simulated: <" in said and "Joules" in said
    assert "Energy" not in said and "Bars" not in said


def test_what_cannot_be_done_is_refused_with_a_remedy():
    for options, message in (
        ({"where": [("m", "1")]}, "no point has 'm'"),
        ({"where": [("n", "7")]}, "Choose from: 1; 10; 100"),
        ({"panels": ["size"]}, "--panels: no point has 'size'"),
        ({"labels": ["a", "b"]}, "one for each sweep"),
        ({"style": Style((72, 72))}, "--size leaves no room"),
    ):
        with pytest.raises(InputError, match=message):
            chart(ENERGY, sized(), **options).image("svg")
    with pytest.raises(InputError, match="leaves no point"):
        chart(ENERGY, capped(1, [1]), capped(2, [2]), where=[("power_limit_w", "2W")])
    with pytest.raises(InputError, match="not a size"):
        size_pt("3x2")
    with pytest.warns(SweepctlWarning, match="not installed"):
        font_families("No Such Font")
