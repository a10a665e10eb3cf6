"""Points that do different work do not compete."""

from orchestrator.answers.best import recommend
from tests.support.runs import repeats, sweep_of
from tests.support.simulated import answer_of, plan_of, runs_of


def test_the_smallest_problem_is_no_overall_winner():
    plan = plan_of(sweep={"graphics_mhz": [900], "params": {"n": [2048, 8192]}})
    answer = answer_of(runs_of(plan), plan.spec)
    assert (answer["found"], answer["one_workload"], answer["setting"]["graphics_mhz"]) == (True, False, None)
    assert [group["for"]["n"] for group in answer["groups"]] == [2048, 8192]


def test_uncounted_work_competes_only_on_the_user_s_word():
    runs = [
        run
        for batch, energy_j in ((8, 100), (16, 90))
        for mhz, share in ((None, 1), (900, 0.8))
        for run in repeats(mhz, [share * energy_j + i for i in range(3)], params={"batch": batch})
    ]
    assert recommend(sweep_of(), runs).overall.winner is None
    assert recommend(sweep_of(), runs, same_work=True).overall.winner.point.params == {"batch": 16}
