"""`advise`, on mixes that can be worked out by hand."""

import pytest

from orchestrator.errors import InputError, NotFoundError
from tests.unit.cli.studies import answered, home, imported, rows_of, said  # noqa: F401


@pytest.fixture
def two_applications(tmp_path):
    compute = {300: (1.0, 300), 250: (1.03, 250), 200: (1.12, 200), 150: (1.6, 150)}
    memory = {300: (1.0, 260), 250: (1.0, 250), 200: (1.0, 200), 150: (1.1, 150)}
    curves = {"compute": compute, "memory": memory}
    imported(tmp_path, [row for name in curves for row in rows_of(name, curves[name], knob="power_limit_w")])


def test_the_limit_is_on_the_weighted_mean_and_one_that_passes_it_alone_is_an_exception(two_applications):
    alike = answered("advise", "compute", "memory")
    assert (alike["setting"]["power_limit_w"], alike["exceptions"]) == (250, [])
    advice = answered("advise", "compute", "memory", "--weight", "memory=3")
    assert (advice["hold"], advice["slowdown_pct"]) == ("sweepctl hold --cap 200", pytest.approx(3))
    low, high = advice["slowdown_ci_pct"]
    assert 2.5 < low < 3 < high < 3.5
    (exception,) = advice["exceptions"]
    assert (exception["name"], exception["exec"]) == ("compute", "sweepctl exec --cap 250 -- COMMAND")
    assert "compute must run on GPUs without the hold" in said("advise", "compute", "memory", "--weight", "memory=3")


def test_the_rest_of_the_node_favours_fewer_and_faster_gpus(two_applications):
    plans = [answered("advise", "memory", "--budget", "6kW", "--rest-of-node", w)["budget"] for w in (0, 600)]
    assert [(plan["gpus"], plan["caps"][0]["setting"]["power_limit_w"]) for plan in plans] == [(40, 150), (8, 150)]
    plan = answered("advise", "compute", "--budget", "3kW", "--rest-of-node", 750)["budget"]
    assert (plan["gpus"], plan["caps"][0]["setting"]["power_limit_w"]) == (3, 250)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--weight", "memry=2"], "memory"),
        (["--weight", "3"], "NAME=3"),
        (["--weight", "memory=-1"], "not a number from 0"),
        (["--weight", "memory=0", "--weight", "compute=0"], "weight of 0"),
        (["--budget", "100W"], "under the 150 W"),
        (["--gpus", "8"], "--budget"),
    ],
)
def test_what_cannot_be_advised_on_is_refused(two_applications, words, cause):
    with pytest.raises(InputError, match=cause):
        said("advise", "compute", "memory", *words)


def test_one_default_is_for_one_model(tmp_path):
    curve = {1380: (1.0, 250), 900: (1.2, 150)}
    old, new = imported(tmp_path, rows_of("old", curve) + rows_of("new", curve, gpu="A100"))
    with pytest.raises(InputError, match="A100 and V100"):
        said("advise", old.id, new.id)


@pytest.fixture
def three_jobs(tmp_path):
    curve = {mhz: (1380 / mhz, 40 + mhz**2 / 9000) for mhz in range(600, 1381, 30)}
    imported(tmp_path, [row for name in ("train-a", "train-b", "serve") for row in rows_of(name, curve, repeats=1)])


def weights_of(*words):
    return {one["name"]: one["weight"] for one in answered("advise", *words)["applications"]}


def test_a_pattern_names_several_applications(three_jobs):
    assert weights_of("train-*", "train-a") == {"train-a": 0.5, "train-b": 0.5}
    with pytest.raises(NotFoundError):
        weights_of("test-*")


def test_weights_may_be_percentages_if_all_are(three_jobs):
    mix = ("train-a", "serve", "--weight", "serve=70%")
    assert weights_of(*mix, "--weight", "train-a=30%") == pytest.approx({"train-a": 0.3, "serve": 0.7})
    for more in ((), ("--weight", "train-a=3")):
        with pytest.raises(InputError, match="percentage"):
            weights_of(*mix, *more)


def test_of_many_plans_the_table_has_those_with_most_work(three_jobs):
    budget = answered("advise", "serve", "--budget", "8kW")["budget"]
    table = said("advise", "serve", "--budget", "8kW").partition(f"The 12 of {len(budget['others'])} with most work")[2]
    counts = [int(line.split()[0]) for line in table.partition("\n\n")[0].splitlines()[2:]]
    by_work = sorted(budget["others"], key=lambda plan: -plan["work"])
    assert sorted(counts) == sorted(plan["gpus"] for plan in by_work[:12])
